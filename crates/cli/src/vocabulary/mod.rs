//! Turning text into tokens, by a `tokenizer.json` or by a GGUF file's metadata.

mod gguf;
mod pieces;
mod stream;

use anyhow::{Error, Result};
use pieces::Pieces;
pub(crate) use stream::TextStream;
use tokenizers::{NormalizerWrapper, OffsetType, Tokenizer};

use crate::files::ModelFiles;

pub(crate) struct Vocabulary {
    /// Decodes, finds added tokens, and encodes unless there are `pieces`.
    pub(crate) tokenizer: Tokenizer,
    pieces: Option<Pieces>,
    /// The tokens that go before and after a prompt, if the tokenizer does not add them itself.
    ends: [Option<u32>; 2],
}

impl Vocabulary {
    pub(crate) fn load(files: &ModelFiles) -> Result<Self> {
        if let Some(metadata) = files.gguf_metadata() {
            return gguf::vocabulary(metadata);
        }
        let (mut tokenizer, _) = files.tokenizer()?;
        tokenizer.with_truncation(None).map_err(Error::from_boxed)?;
        Ok(Self { tokenizer, pieces: None, ends: [None; 2] })
    }

    /// The tokens of `text` alone.
    pub(crate) fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.ids(text, false).map_err(Error::from_boxed)
    }

    /// The same, with the special tokens that the model expects round a prompt.
    pub(crate) fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        let [start, end] = self.ends;
        let ids = self.ids(text, true).map_err(Error::from_boxed)?;
        Ok(start.into_iter().chain(ids).chain(end).collect())
    }

    fn ids(&self, text: &str, is_prompt: bool) -> tokenizers::Result<Vec<u32>> {
        let Some(pieces) = &self.pieces else {
            return Ok(self.tokenizer.encode_fast(text, is_prompt)?.get_ids().to_vec());
        };
        let added = self.tokenizer.get_added_vocabulary();
        let mut parts = added.extract_and_normalize(None::<&NormalizerWrapper>, text);
        parts.tokenize(|part| pieces.tokenize(part.get()))?;
        Ok(parts.into_encoding(None, 0, OffsetType::None)?.get_ids().to_vec())
    }
}
