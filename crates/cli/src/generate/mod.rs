//! `tilewise generate`.

mod completion;
mod drafts;
mod generator;
mod options;
mod prompt_cache;
mod prompts;
mod rules;
mod stops;

use anyhow::{Result, ensure};
use clap::Args;
use completion::Finish;
pub(crate) use generator::Generator;
pub(crate) use options::Options;
pub(crate) use prompts::{Prompt, TooLong};

use crate::conversation::{Role, Template};
use crate::{note, text};

pub(crate) const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub(crate) struct Arguments {
    /// The text to complete, or to answer; - reads all of standard input
    #[arg(default_value = "-")]
    prompt: String,
    /// Wait for standard input and add it to the prompt. Without this, a pipe is waited for only
    /// one second
    #[arg(value_name = "-", value_parser = [text::STDIN], hide_possible_values = true)]
    then: Option<String>,
    /// Put the prompt in the model's chat template, as a user's turn
    #[arg(long)]
    chat: bool,
    #[command(flatten)]
    options: Options,
}

impl Arguments {
    /// The prompt, and after a blank line any text that is piped in.
    fn whole_prompt(&self) -> Result<String> {
        let prompt = text::of_argument(&self.prompt)?;
        let is_read = self.prompt == text::STDIN;
        match if is_read || self.then.is_some() { Some(!is_read) } else { text::is_piped() } {
            Some(true) => {
                let piped = text::of_argument(text::STDIN)?;
                note(format_args!("adding {} bytes of standard input to the prompt", piped.len()));
                return Ok(if piped.is_empty() { prompt } else { format!("{prompt}\n\n{piped}") });
            }
            Some(false) => {}
            None => note(format_args!(
                "standard input is open but silent, and is left out: give - after the prompt to wait for it"
            )),
        }
        Ok(prompt)
    }
}

pub(crate) fn run(arguments @ Arguments { chat, options, .. }: &Arguments) -> Result<()> {
    let prompt = arguments.whole_prompt()?;
    ensure!(!prompt.is_empty(), "the prompt is empty");
    let (mut generator, files, settings) = Generator::open(options)?;
    let is_chat = *chat || options.system.is_some();
    let prompt_ids = if is_chat {
        let mut conversation = generator.start_conversation(&files)?;
        conversation.push(Role::User, prompt);
        Prompt::Chat(&conversation).ids(&generator.vocabulary, &settings)?
    } else {
        Template::prefetch(&files);
        Prompt::Plain(&prompt).ids(&generator.vocabulary, &settings)?
    };
    // This can fail, and is quicker than reading the weights.
    generator.max_tokens(prompt_ids.len())?;
    let model = generator.load(files, settings)?;
    let mut session = generator.start_session(&model)?;
    let report = generator.complete(&mut session, prompt_ids)?;

    let said_nothing = report.finish_reason == Finish::Stop && report.text.trim().is_empty();
    let has_template =
        || matches!(options.files().and_then(|files| Template::read(&files)), Ok(Some(_)));
    if said_nothing && !is_chat && options.stops.is_empty() && has_template() {
        note(format_args!("the model stopped at once. It has a chat template, so try --chat"));
    }
    Ok(())
}
