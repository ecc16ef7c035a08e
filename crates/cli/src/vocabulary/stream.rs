//! Decoding tokens as they come, into the text that decoding them together would give.

use anyhow::{Context, Error, Result};
use tokenizers::Tokenizer;

pub(crate) struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// Tokens whose text is out, and then those that wait. Decoders treat a first token apart, so
    /// the waiting ones need the others before them.
    ids: Vec<u32>,
    shown: usize,
}

impl<'a> TextStream<'a> {
    /// The text continues `prompt`, so it keeps a leading space. No byte of the prompt joins it.
    pub(crate) fn after(tokenizer: &'a Tokenizer, prompt: &[u32]) -> Result<Self> {
        let mut stream = Self { tokenizer, ids: Vec::new(), shown: 0 };
        for &id in prompt.iter().rev() {
            if stream.can_end_text(id) && is_whole(&stream.decode(&[id])?) {
                stream.ids.push(id);
                stream.shown = 1;
                break;
            }
        }
        Ok(stream)
    }

    /// The text that no later token can change any more, which may be none.
    pub(crate) fn push(&mut self, id: u32) -> Result<String> {
        self.ids.push(id);
        if self.can_end_text(id) && is_whole(&self.decode(&self.ids)?) {
            return self.flush();
        }
        Ok(String::new())
    }

    /// All the text that waits.
    pub(crate) fn flush(&mut self) -> Result<String> {
        let old = self.decode(&self.ids[..self.shown])?;
        let all = self.decode(&self.ids)?;
        let new = all.strip_prefix(&old).context(
            "the tokenizer's decoder changes text that it gave before, which is not implemented",
        )?;
        self.ids.drain(..self.shown);
        self.shown = self.ids.len();
        Ok(new.to_owned())
    }

    /// A run of byte tokens is decoded as one, and one bad byte spoils it all. Tokens that are
    /// left out of the text do not end such a run.
    fn can_end_text(&self, id: u32) -> bool {
        self.tokenizer.id_to_token(id).is_some_and(|token| {
            let is_byte = token.len() == 6 && token.starts_with("<0x") && token.ends_with('>');
            !is_byte && !self.tokenizer.get_added_vocabulary().is_special_token(&token)
        })
    }

    fn decode(&self, ids: &[u32]) -> Result<String> {
        self.tokenizer.decode(ids, true).map_err(Error::from_boxed)
    }
}

/// Whether a text stops at the end of a character.
fn is_whole(text: &str) -> bool {
    !text.ends_with(char::REPLACEMENT_CHARACTER)
}

#[cfg(test)]
mod tests {
    use std::str::FromStr;

    use proptest::collection::vec;
    use proptest::prelude::*;
    use serde_json::{Value, json};
    use tilewise_testkit::config;

    use super::*;

    /// Token 0 is a word, 1 is special, and the others are `pieces`.
    fn tokenizer(decoder: Value, pieces: [&str; 7]) -> Tokenizer {
        let tokens = ["a", "<s>"].iter().chain(&pieces).zip(0..);
        let vocabulary: Value = tokens.map(|(&token, id)| (token, id)).collect();
        let file = json!({
            "added_tokens": [{"id": 1, "content": "<s>", "special": true, "single_word": false,
                "lstrip": false, "rstrip": false, "normalized": false}],
            "decoder": decoder,
            "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "a"},
        });
        Tokenizer::from_str(&file.to_string()).unwrap()
    }

    fn byte_fallback() -> Tokenizer {
        let steps = json!([
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]);
        let pieces = ["<0x0A>", "<0xE9>", "▁word", "<0xC3>", "<0xA9>", "▁", "\u{FFFD}"];
        tokenizer(json!({"type": "Sequence", "decoders": steps}), pieces)
    }

    fn byte_level() -> Tokenizer {
        let decoder =
            json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
        tokenizer(decoder, ["Ċ", "é", "Ġword", "Ã", "©", "©Ã", "ï¿½"])
    }

    fn pieces(tokenizer: &Tokenizer, prompt: &[u32], ids: &[u32]) -> Vec<String> {
        let mut stream = TextStream::after(tokenizer, prompt).unwrap();
        let mut pieces = Vec::from_iter(ids.iter().map(|&id| stream.push(id).unwrap()));
        pieces.push(stream.flush().unwrap());
        pieces
    }

    #[test]
    fn text_waits_only_while_it_may_change() {
        let spoilt = ["", "", "\u{FFFD}\u{FFFD} word", " word", ""];
        assert_eq!(pieces(&byte_fallback(), &[0], &[2, 3, 4, 4]), spoilt);
        assert_eq!(pieces(&byte_fallback(), &[0, 8], &[4]), [" word", ""]);
        assert_eq!(pieces(&byte_level(), &[0, 8], &[2, 5, 6, 5]), ["\n", "", "é", "", "\u{FFFD}"]);
    }

    proptest! {
        #![proptest_config(config(2000))]

        #[test]
        fn the_pieces_join_to_the_whole(prompt in vec(0..10_u32, 0..4), ids in vec(0..10_u32, 0..12)) {
            for tokenizer in [byte_fallback(), byte_level()] {
                let whole = tokenizer.decode(&[&[0], &ids[..]].concat(), true).unwrap();
                let prompt = [&[0], &prompt[..]].concat();
                prop_assert_eq!(pieces(&tokenizer, &prompt, &ids).concat(), &whole[1..]);
            }
        }
    }
}
