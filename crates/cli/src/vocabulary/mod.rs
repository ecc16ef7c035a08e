//! Turning text into tokens, by a `tokenizer.json` or by a GGUF file's metadata.

mod gguf;
mod pieces;
mod pre_tokenizer;
mod spelling;
mod stream;

use std::collections::HashMap;

use anyhow::{Error, Result};
use pieces::Pieces;
use spelling::Spelling;
pub(crate) use stream::TextStream;
use tokenizers::{Model, NormalizerWrapper, OffsetType, PreTokenizer, Token, Tokenizer};

use crate::files::{ModelFiles, check_runs};

pub(crate) struct Vocabulary {
    /// Finds added tokens, and encodes unless there are `pieces`.
    pub(crate) tokenizer: Tokenizer,
    pieces: Option<Pieces>,
    /// The tokens that go before and after a prompt, if the tokenizer does not add them itself.
    ends: [Option<u32>; 2],
    spelling: Spelling,
    /// The tokens that end a text. A folder lists its own in `generation_config.json`.
    pub(crate) stop_ids: Vec<u32>,
}

impl Vocabulary {
    pub(crate) fn load(files: &ModelFiles) -> Result<Self> {
        if let Some(metadata) = files.gguf_metadata() {
            return gguf::vocabulary(metadata);
        }
        let (mut tokenizer, _) = files.tokenizer()?;
        tokenizer.with_truncation(None).map_err(Error::from_boxed)?;
        Ok(Self::of(tokenizer))
    }

    fn of(tokenizer: Tokenizer) -> Self {
        let spelling = Spelling::of(&tokenizer);
        Self { tokenizer, pieces: None, ends: [None; 2], spelling, stop_ids: Vec::new() }
    }

    /// The spelling of a token that is special, and so is never printed.
    pub(crate) fn special_token(&self, id: u32) -> Option<&str> {
        let added = self.tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        added.get(&id).filter(|token| token.special).map(|token| &*token.content)
    }

    /// A model may have more tokens than its vocabulary, for padding.
    fn has_text(&self, id: u32) -> bool {
        self.special_token(id).is_none() && self.tokenizer.id_to_token(id).is_some()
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

    /// The tokens of a rendered chat template, with the start token if the model needs one that the
    /// template lacks. Once the added tokens are found, each stand-in gives way to its original.
    pub(crate) fn encode_chat(
        &self,
        text: &str,
        originals: &HashMap<char, char>,
    ) -> Result<Vec<u32>> {
        let ids = self.chat_ids(text, originals).map_err(Error::from_boxed)?;
        let start = self.ends[0].filter(|start| ids.first() != Some(start));
        Ok(start.into_iter().chain(ids).collect())
    }

    fn chat_ids(
        &self,
        text: &str,
        originals: &HashMap<char, char>,
    ) -> tokenizers::Result<Vec<u32>> {
        check_runs(text)?;
        let tokenizer = &self.tokenizer;
        let added = tokenizer.get_added_vocabulary();
        let mut parts = added.extract_and_normalize(tokenizer.get_normalizer(), text);
        parts.normalize(|part| {
            part.map(|character| originals.get(&character).copied().unwrap_or(character));
            Ok(())
        })?;
        if let Some(splits) = tokenizer.get_pre_tokenizer() {
            splits.pre_tokenize(&mut parts)?;
        }
        parts.tokenize(|part| self.ordinary_tokens(part.get()))?;
        Ok(parts.into_encoding(None, 0, OffsetType::None)?.get_ids().to_vec())
    }

    /// The tokens of a word. If merging reaches a special token, its characters are taken one by one.
    fn ordinary_tokens(&self, word: &str) -> tokenizers::Result<Vec<Token>> {
        let model = self.tokenizer.get_model();
        let tokens = match &self.pieces {
            Some(pieces) => pieces.tokenize(word)?,
            None => model.tokenize(word)?,
        };
        let added = self.tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        let mut ordinary = Vec::new();
        for token in tokens {
            // The token for what the vocabulary lacks is special too, but is not spelt.
            let Some(special) =
                added.get(&token.id).filter(|t| t.special && word.contains(&t.content))
            else {
                ordinary.push(token);
                continue;
            };
            for character in special.content.chars().map(String::from) {
                ordinary.extend(match &self.pieces {
                    Some(pieces) => pieces.tokens_of(&character)?,
                    None => model.tokenize(&character)?,
                });
            }
        }
        Ok(ordinary)
    }

    fn ids(&self, text: &str, is_prompt: bool) -> tokenizers::Result<Vec<u32>> {
        let Some(pieces) = &self.pieces else {
            check_runs(text)?;
            return Ok(self.tokenizer.encode_fast(text, is_prompt)?.get_ids().to_vec());
        };
        let added = self.tokenizer.get_added_vocabulary();
        let mut parts = added.extract_and_normalize(None::<&NormalizerWrapper>, text);
        parts.tokenize(|part| pieces.tokenize(part.get()))?;
        Ok(parts.into_encoding(None, 0, OffsetType::None)?.get_ids().to_vec())
    }
}
