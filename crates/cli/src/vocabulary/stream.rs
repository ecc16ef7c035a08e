//! Decoding tokens as they come.

use anyhow::Result;
use encoding_rs::{Decoder, UTF_8};

use super::Vocabulary;

pub(crate) struct TextStream<'a> {
    vocabulary: &'a Vocabulary,
    /// The last token that had any text.
    previous: Option<u32>,
    /// Holds the start of a character until the rest of it comes.
    decoder: Decoder,
}

impl<'a> TextStream<'a> {
    /// The text continues `prompt`, so it keeps a leading space. No byte of the prompt joins it.
    pub(crate) fn after(vocabulary: &'a Vocabulary, prompt: &[u32]) -> Self {
        let previous = prompt.iter().copied().rfind(|&id| vocabulary.has_text(id));
        Self { vocabulary, previous, decoder: UTF_8.new_decoder_without_bom_handling() }
    }

    /// The whole characters that a token adds. A special token adds none.
    pub(crate) fn push(&mut self, id: u32) -> Result<String> {
        let Vocabulary { tokenizer, spelling, pieces, .. } = self.vocabulary;
        if !self.vocabulary.has_text(id) {
            return Ok(String::new());
        }
        let previous = self.previous.replace(id);
        let mut bytes = &spelling.bytes(tokenizer, previous, id)?[..];
        // SentencePiece puts a space before a text, and would put another before this one.
        if previous.is_none() && pieces.as_ref().is_some_and(|pieces| pieces.adds_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        Ok(self.decode(bytes, false))
    }

    /// U+FFFD if the tokens ended inside a character, and else nothing.
    pub(crate) fn finish(mut self) -> String {
        self.decode(&[], true)
    }

    fn decode(&mut self, bytes: &[u8], is_last: bool) -> String {
        let most = self.decoder.max_utf8_buffer_length(bytes.len());
        let mut text = String::with_capacity(most.unwrap_or_default());
        let _ = self.decoder.decode_to_string(bytes, &mut text, is_last);
        text
    }
}

#[cfg(test)]
mod tests {
    use std::str::FromStr;

    use proptest::collection::vec;
    use proptest::prelude::*;
    use serde_json::{Value, json};
    use tilewise_testkit::config;
    use tokenizers::Tokenizer;

    use super::*;

    /// Token 0 is a word, 1 is special, 2 is added, and the others are `pieces`.
    fn vocabulary(decoder: Value, pieces: [&str; 7]) -> Vocabulary {
        let tokens = ["a", "<s>", "café"].iter().chain(&pieces).zip(0..);
        let vocabulary: Value = tokens.map(|(&token, id)| (token, id)).collect();
        let added = [(1, "<s>"), (2, "café")].map(|(id, content)| {
            json!({"id": id, "content": content, "special": id == 1, "single_word": false,
                "lstrip": false, "rstrip": false, "normalized": false})
        });
        let file = json!({
            "added_tokens": added,
            "decoder": decoder,
            "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "a"},
        });
        Vocabulary::of(Tokenizer::from_str(&file.to_string()).unwrap())
    }

    fn byte_fallback() -> Vocabulary {
        let steps = json!([
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]);
        let pieces = ["<0x0A>", "<0xE9>", "▁word", "<0xC3>", "<0xA9>", "▁", "\u{FFFD}"];
        vocabulary(json!({"type": "Sequence", "decoders": steps}), pieces)
    }

    fn byte_level() -> Vocabulary {
        let decoder =
            json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
        vocabulary(decoder, ["Ċ", "é", "Ġword", "Ã", "©", "Ġ", "ï¿½"])
    }

    /// What the tokens of either vocabulary stand for. The last is past its end.
    const BYTES: [&[u8]; 11] = [
        b"a",
        b"",
        b"caf\xC3\xA9",
        b"\n",
        b"\xE9",
        b" word",
        b"\xC3",
        b"\xA9",
        b" ",
        b"\xEF\xBF\xBD",
        b"",
    ];

    fn pieces(vocabulary: &Vocabulary, prompt: &[u32], ids: &[u32]) -> Vec<String> {
        let mut stream = TextStream::after(vocabulary, prompt);
        let mut pieces = Vec::from_iter(ids.iter().map(|&id| stream.push(id).unwrap()));
        pieces.push(stream.finish());
        pieces
    }

    #[test]
    fn only_an_unfinished_character_waits_or_is_replaced() {
        for vocabulary in [byte_fallback(), byte_level()] {
            assert_eq!(pieces(&vocabulary, &[0], &[3, 6, 7, 6]), ["\n", "", "é", "", "\u{FFFD}"]);
        }
        assert_eq!(pieces(&byte_fallback(), &[], &[1, 5, 5]), ["", "word", " word", ""]);
    }

    proptest! {
        #![proptest_config(config(2000))]

        #[test]
        fn the_pieces_join_to_the_whole(prompt in vec(0..11_u32, 0..4), ids in vec(0..11_u32, 0..12)) {
            let whole = Vec::from_iter(ids.iter().flat_map(|&id| BYTES[id as usize]).copied());
            for vocabulary in [byte_fallback(), byte_level()] {
                let prompt = [&[0], &prompt[..]].concat();
                prop_assert_eq!(pieces(&vocabulary, &prompt, &ids).concat(), String::from_utf8_lossy(&whole));
            }
        }
    }
}
