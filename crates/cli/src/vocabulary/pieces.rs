//! SentencePiece's encoding: from single characters, join the neighbours that make the best token.
//!
//! The `tokenizers` crate ranks pairs, not tokens, and so breaks ties between equal scores otherwise.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use tokenizers::Token;

/// What stands for a space in a token.
pub(super) const SPACE: &str = "\u{2581}";

pub(super) struct Pieces {
    /// Each token's id, and how many tokens have a lower score.
    tokens: HashMap<String, (u32, usize)>,
    pub(super) adds_space: bool,
    unknown: Option<u32>,
}

/// Two neighbours that make a token. The greatest has the best score, and is then the leftmost.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Join {
    merit: usize,
    start: Reverse<usize>,
    middle: usize,
    end: usize,
}

impl Pieces {
    pub(super) fn new(
        texts: &[String],
        scores: &[f32],
        adds_space: bool,
        unknown: Option<u32>,
    ) -> Self {
        let mut sorted = scores.to_vec();
        sorted.sort_by(f32::total_cmp);
        let merits = scores.iter().map(|score| sorted.partition_point(|other| other < score));
        Self { tokens: texts.iter().cloned().zip((0..).zip(merits)).collect(), adds_space, unknown }
    }

    pub(super) fn tokenize(&self, text: &str) -> tokenizers::Result<Vec<Token>> {
        let prefix = if self.adds_space && !text.is_empty() { SPACE } else { "" };
        self.tokens_of(&(prefix.to_owned() + &text.replace(' ', SPACE)))
    }

    /// The same, for text whose spaces are spelt as in tokens.
    pub(super) fn tokens_of(&self, text: &str) -> tokenizers::Result<Vec<Token>> {
        let ends = self.join(text);
        let mut ids = Vec::new();
        let mut start = 0;
        while let Some(end) = ends[start] {
            let piece = &text[start..end];
            match self.id(piece) {
                Some(id) => ids.push(id),
                None => ids.extend(self.spelt_in_bytes(piece)?),
            }
            start = end;
        }
        Ok(ids.into_iter().map(|id| Token::new(id, String::new(), (0, 0))).collect())
    }

    /// For each byte of `text` and for its end, where the piece that starts there ends.
    fn join(&self, text: &str) -> Vec<Option<usize>> {
        let mut ends = vec![None; text.len() + 1];
        let mut starts = ends.clone();
        for (start, character) in text.char_indices() {
            ends[start] = Some(start + character.len_utf8());
            starts[start + character.len_utf8()] = Some(start);
        }
        let across = |middle: usize, starts: &[Option<usize>], ends: &[Option<usize>]| {
            let (start, end) = starts[middle].zip(ends[middle])?;
            let &(_, merit) = self.tokens.get(&text[start..end])?;
            Some(Join { merit, start: Reverse(start), middle, end })
        };
        let mut joins: BinaryHeap<Join> =
            (0..text.len()).filter_map(|middle| across(middle, &starts, &ends)).collect();
        while let Some(Join { start: Reverse(start), middle, end, .. }) = joins.pop() {
            // Either side may have joined another since.
            if ends[start] == Some(middle) && ends[middle] == Some(end) {
                ends[start] = Some(end);
                ends[middle] = None;
                starts[end] = Some(start);
                joins.extend(across(start, &starts, &ends));
                joins.extend(across(end, &starts, &ends));
            }
        }
        ends
    }

    fn spelt_in_bytes(&self, piece: &str) -> tokenizers::Result<Vec<u32>> {
        let bytes: Option<_> =
            piece.bytes().map(|byte| self.id(&format!("<0x{byte:02X}>"))).collect();
        let ids = bytes.or(self.unknown.map(|id| vec![id]));
        ids.ok_or_else(|| format!("the vocabulary has no token for {piece:?}").into())
    }

    fn id(&self, piece: &str) -> Option<u32> {
        self.tokens.get(piece).map(|&(id, _)| id)
    }
}
