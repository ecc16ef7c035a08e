//! `tilewise chat`.

mod input;

use anyhow::Result;
use input::Input;

use crate::conversation::{Conversation, Role};
use crate::decoder::{Session, Settings};
use crate::generate::{Generator, Options, Prompt, TooLong};
use crate::{interrupt, note};

pub(crate) fn run(options: &Options) -> Result<()> {
    let (mut generator, files, settings) = Generator::open(options)?;
    let mut conversation = generator.start_conversation(&files)?;
    let model = generator.load(files, settings)?;
    let mut session = generator.start_session(&model)?;

    let mut input = Input::open()?;
    while let Some(turn) = input.next_turn()? {
        conversation.push(Role::User, turn);
        let mut reply = || reply(&mut generator, &mut session, &mut conversation);
        let Input::Terminal(_) = input else {
            reply()?;
            continue;
        };
        match interrupt::surviving_ctrl_c(reply) {
            Err(error) if error.is::<TooLong>() => {
                note(format_args!("that turn is left out: {error}"));
                conversation.pop();
            }
            outcome => outcome?,
        }
    }
    Ok(())
}

fn reply(
    generator: &mut Generator<'_>,
    session: &mut Session<'_>,
    conversation: &mut Conversation,
) -> Result<()> {
    let prompt_ids = fit(generator, &session.model.settings, conversation)?;
    conversation.push(Role::Assistant, generator.complete(session, prompt_ids)?.text);
    Ok(())
}

/// The prompt's tokens, after dropping the oldest turns if they leave too little room for a reply.
///
/// All that is left must then be fed again, so it is cut to half of the context, and not just enough.
fn fit(
    generator: &Generator<'_>,
    settings: &Settings,
    conversation: &mut Conversation,
) -> Result<Vec<u32>> {
    let limit = settings.max_positions;
    let ids_of = |kept: &Conversation| Prompt::Chat(kept).ids(&generator.vocabulary, settings);
    let earlier = conversation.earlier_turns();
    match ids_of(conversation) {
        Ok(ids) if ids.len() + generator.max_tokens(ids.len())?.min(limit / 4) <= limit => {
            return Ok(ids);
        }
        Err(error) if error.is::<TooLong>() && earlier > 0 => {}
        Ok(_) if earlier > 0 => {}
        outcome => return outcome,
    }
    let is_too_long = |&dropped: &usize| {
        !ids_of(&conversation.without_oldest(dropped)).is_ok_and(|ids| ids.len() <= limit / 2)
    };
    let dropped = 1 + Vec::from_iter(1..earlier).partition_point(is_too_long);
    let kept = conversation.without_oldest(dropped);
    let ids = ids_of(&kept)?;
    note(format_args!(
        "the model's {limit} positions are full: dropping the oldest {dropped} of {earlier} earlier turns, with their replies"
    ));
    *conversation = kept;
    Ok(ids)
}
