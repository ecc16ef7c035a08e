//! Guessing the next tokens from the text so far, which is known as prompt lookup decoding.

use std::collections::HashMap;

/// The fewest tokens that must repeat an earlier passage before its continuation is worth a try.
const NGRAM: usize = 3;
/// Longer repeats are not told apart.
const LONGEST_MATCH: usize = 64;

#[derive(Default)]
pub(super) struct Drafter {
    /// The position after each n-gram's latest occurrence, among the first `indexed` positions.
    latest: HashMap<[u32; NGRAM], usize>,
    indexed: usize,
    /// How far back the last guess was copied from.
    distance: Option<usize>,
}

impl Drafter {
    /// Up to `most` tokens that may follow `text`, which has only grown since the last call.
    ///
    /// A wrong guess costs a row in every product, so the guess is only as long as the repeat that
    /// suggests it. While a quotation goes on, that doubles at each step.
    pub(super) fn guess<'t>(&mut self, text: &'t [u32], most: usize) -> &'t [u32] {
        let Some(last) = text.last_chunk().filter(|_| most > 0) else { return &[] };
        for end in self.indexed.max(NGRAM)..text.len() {
            self.latest.insert(*text[..end].last_chunk().expect("it has an n-gram"), end);
        }
        self.indexed = text.len();
        let repeated = |&end: &usize| {
            let pairs = text[..end].iter().rev().zip(text.iter().rev());
            pairs.take(LONGEST_MATCH).take_while(|(earlier, later)| earlier == later).count()
        };
        let candidates =
            [self.latest.get(last).copied(), self.distance.map(|distance| text.len() - distance)];
        let best = candidates
            .into_iter()
            .flatten()
            .max_by_key(repeated)
            .filter(|end| repeated(end) >= NGRAM);
        self.distance = best.map(|end| text.len() - end);
        best.map_or(&[], |end| {
            &text[end..text.len().min(end + most.min(repeated(&end) + 1 - NGRAM))]
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guess_continues_an_earlier_passage_and_grows_with_the_repeat() {
        let text = [1, 2, 3, 4, 5, 6, 7, 8, 9, 2, 3, 4, 0, 1, 2, 3, 4, 5, 6];
        let drafter = &mut Drafter::default();
        assert_eq!(drafter.guess(&text[..15], 8), [0; 0]);
        assert_eq!(drafter.guess(&text[..16], 8), [4]);
        // The later "2 3 4" is a shorter repeat than the passage that is being quoted.
        assert_eq!(drafter.guess(&text[..17], 8), [5, 6]);
        assert_eq!(drafter.guess(&text, 3), [7, 8, 9]);
    }
}
