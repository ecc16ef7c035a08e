//! `tilewise chat`.

mod conversation;
mod template;

use std::io::{self, IsTerminal, Write};

use anyhow::Result;
pub(crate) use conversation::{Conversation, Role};
pub(crate) use template::Template;

use crate::generate::{Generator, Options, Prompt};
use crate::{note, text};

pub(crate) fn run(options: &Options) -> Result<()> {
    let (mut generator, files, settings) = Generator::open(options)?;
    let mut conversation = generator.start_conversation(&files)?;
    let model = generator.load(files, settings)?;
    let mut session = generator.start_session(&model)?;

    let is_interactive = io::stdin().is_terminal();
    if is_interactive {
        note(format_args!("each line is a turn: end the conversation with {}", text::END_KEY));
    }
    let mut lines = text::lines(io::stdin().lock());
    loop {
        if is_interactive {
            write!(io::stderr(), "> ")?;
        }
        let Some(line) = lines.next().transpose()? else { return Ok(()) };
        if line.trim().is_empty() {
            continue;
        }
        conversation.push(Role::User, line);
        let prompt_ids = Prompt::Chat(&conversation).ids(&generator.vocabulary, &model.settings)?;
        let reply = generator.complete(&mut session, prompt_ids)?;
        conversation.push(Role::Assistant, reply.text);
    }
}
