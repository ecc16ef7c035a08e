//! Turning a text, or a conversation, into tokens that a model can take.

use std::fmt;

use anyhow::{Result, bail, ensure};

use crate::conversation::Conversation;
use crate::decoder::Settings;
use crate::vocabulary::Vocabulary;

/// Eight times what prose takes. A prompt far too long is refused before it is tokenised.
const PROMPT_BYTES_A_POSITION: usize = 32;

pub(crate) enum Prompt<'a> {
    Plain(&'a str),
    Chat(&'a Conversation),
}

/// The error for a prompt that the model has too few positions for.
#[derive(Debug)]
pub(crate) struct TooLong(String);

impl fmt::Display for TooLong {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Prompt<'_> {
    pub(crate) fn ids(&self, vocabulary: &Vocabulary, settings: &Settings) -> Result<Vec<u32>> {
        let limit = settings.max_positions;
        let max_bytes = limit.saturating_mul(PROMPT_BYTES_A_POSITION).max(1 << 20);
        let (what, bytes) = match self {
            Self::Plain(text) => ("the prompt", text.len()),
            Self::Chat(conversation) => ("the conversation", conversation.text_bytes()),
        };
        ensure!(
            bytes <= max_bytes,
            TooLong(format!(
                "{what} has {bytes} bytes, but the limit is {max_bytes}, as the model takes at most {limit} tokens"
            ))
        );
        let ids = match self {
            Self::Plain(text) => vocabulary.encode_prompt(text)?,
            Self::Chat(conversation) => conversation.prompt_ids(vocabulary)?,
        };
        let given = ids.len();
        ensure!(given > 0, "{what} has no tokens");
        ensure!(
            given <= limit,
            TooLong(format!("{what} has {given} tokens, but the model takes at most {limit}"))
        );
        if let Some(id) = ids.iter().find(|&&id| id as usize >= settings.vocabulary) {
            bail!(
                "the tokenizer gives token {id}, but the model's vocab_size is {}",
                settings.vocabulary
            );
        }
        Ok(ids)
    }
}
