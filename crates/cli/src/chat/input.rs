//! Where a conversation's turns come from.

use std::io::{self, IsTerminal};

use anyhow::{Context, Result};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};

use crate::note;
use crate::text::Lines;

pub(super) enum Input {
    /// A line editor. A paste is one turn, however many lines it has.
    Terminal(Box<DefaultEditor>),
    /// Each line is a turn.
    Piped(Lines<'static>),
}

impl Input {
    pub(super) fn open() -> Result<Self> {
        if !io::stdin().is_terminal() {
            return Ok(Self::Piped(Lines::new(io::stdin())?));
        }
        // The prompt stays on the terminal when the replies are redirected.
        let config = Config::builder().behavior(Behavior::PreferTerm).auto_add_history(true);
        let editor =
            DefaultEditor::with_config(config.build()).context("cannot use the terminal")?;
        note(format_args!("Enter sends a turn, Ctrl-C stops a reply, and Ctrl-D ends the chat"));
        Ok(Self::Terminal(editor.into()))
    }

    /// The next turn that is not blank, or `None` at the end of the input.
    pub(super) fn next_turn(&mut self) -> Result<Option<String>> {
        loop {
            let turn = match self {
                Self::Piped(lines) => lines.next().transpose()?,
                Self::Terminal(editor) => match editor.readline("> ") {
                    Err(ReadlineError::Interrupted) => continue,
                    Err(ReadlineError::Eof) => None,
                    turn => Some(turn.context("cannot read the terminal")?),
                },
            };
            if turn.as_ref().is_none_or(|turn| !turn.trim().is_empty()) {
                return Ok(turn);
            }
        }
    }
}
