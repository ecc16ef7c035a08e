//! The bytes that a token stands for.
//!
//! The `tokenizers` crate decodes to text, and so spoils a token that ends inside a character.

use anyhow::{Context, Error, Result};
use tokenizers::{DecoderWrapper, Tokenizer};

pub(super) enum Spelling {
    /// Each token's bytes, as its type in a GGUF file gives them.
    Listed(Vec<Vec<u8>>),
    /// Each character of a token stands for a byte, unless the token is an added one.
    ByteLevel,
    /// What the tokenizer's decoder makes of the token.
    Decoded { has_byte_tokens: bool },
}

impl Spelling {
    pub(super) fn of(tokenizer: &Tokenizer) -> Self {
        let steps = match tokenizer.get_decoder() {
            Some(DecoderWrapper::Sequence(steps)) => steps.get_decoders(),
            decoder => decoder.map_or(&[][..], std::slice::from_ref),
        };
        if steps.iter().any(|step| matches!(step, DecoderWrapper::ByteLevel(_))) {
            return Self::ByteLevel;
        }
        let has_byte_tokens = steps.iter().any(|it| matches!(it, DecoderWrapper::ByteFallback(_)));
        Self::Decoded { has_byte_tokens }
    }

    /// Decoders treat a text's first token apart, so they need the `previous` one if there is one.
    /// Neither token is special.
    pub(super) fn bytes(
        &self,
        tokenizer: &Tokenizer,
        previous: Option<u32>,
        id: u32,
    ) -> Result<Vec<u8>> {
        let token = tokenizer.id_to_token(id).unwrap_or_default();
        let is_added =
            tokenizer.get_added_vocabulary().get_added_tokens_decoder().contains_key(&id);
        Ok(match (self, byte_token(&token)) {
            (Self::Listed(all), _) => all.get(id as usize).cloned().unwrap_or_default(),
            (Self::ByteLevel, _) if is_added => token.into_bytes(),
            (Self::ByteLevel, _) => bytes_of_characters(&token),
            (Self::Decoded { has_byte_tokens: true }, Some(byte)) => vec![byte],
            (Self::Decoded { .. }, _) => {
                let decode = |ids: &[u32]| tokenizer.decode(ids, true).map_err(Error::from_boxed);
                let both = decode(&[previous.as_slice(), &[id]].concat())?;
                let own = both.strip_prefix(&decode(previous.as_slice())?).context(
                    "the tokenizer's decoder changes text that it gave before, which is not implemented",
                )?;
                own.into()
            }
        })
    }
}

/// The byte of a token like `<0x0A>`.
pub(super) fn byte_token(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

/// Undoes GPT-2's spelling of bytes: a printable byte of Latin-1 is its own character, and the others
/// are U+0100 and on, in order. A token with any other character is text already.
pub(super) fn bytes_of_characters(token: &str) -> Vec<u8> {
    let is_printable = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..);
    let byte_of = |character: char| match u8::try_from(character) {
        Ok(byte) => Some(byte).filter(is_printable),
        Err(_) => (0..=255).filter(|byte| !is_printable(byte)).nth(character as usize - 0x100),
    };
    token.chars().map(byte_of).collect::<Option<_>>().unwrap_or_else(|| token.into())
}
