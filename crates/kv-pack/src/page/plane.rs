//! One part of a record, such as its keys or their scales, for all 64 tokens.

use tilewise_dtypes::Element;
use tilewise_dtypes::internal::{Format, cast, cast_mut};
use tilewise_strided::{MatMut, MatRef, Placement, copy};
use tilewise_tile::nibbles::PER_WORD;
use tilewise_tile::{COLUMN_GROUP, PANEL, panel_range};

use super::PAGE_TOKENS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Order {
    /// `[element][token]`, so that a vector of scores needs no horizontal sum.
    Transposed,
    /// Panels of `[token][64 elements]`, the last one narrower and padded with zeros.
    Panels,
    /// The same for nibbles, with eight tokens in a word. A token's own words have eight elements.
    NibblePanels,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Plane {
    /// The first byte within a record.
    pub(super) start: usize,
    pub(super) format: Format,
    /// The elements, or words, of one token.
    pub(super) len: usize,
    pub(super) order: Order,
}

impl Plane {
    /// The byte after the last.
    #[inline]
    pub(super) fn end(&self) -> usize {
        let len = match self.order {
            Order::Transposed => self.len,
            Order::Panels => self.len.next_multiple_of(COLUMN_GROUP),
            Order::NibblePanels => self.len.next_multiple_of(COLUMN_GROUP / PER_WORD),
        };
        self.start + PAGE_TOKENS * len * self.format.size()
    }

    /// What the plane adds to a packed token.
    pub(super) fn token_bytes(&self) -> usize {
        (self.len * self.format.size()).next_multiple_of(size_of::<f32>())
    }

    #[inline]
    pub(super) fn elements<'a, T: Element>(&self, record: &'a [u8]) -> &'a [T] {
        cast(&record[self.start..self.end()])
    }

    /// One panel as `[tokens, elements]`, padding included.
    #[inline]
    pub(super) fn panel<'a>(&self, record: &'a [u8], panel: usize) -> MatRef<'a> {
        MatRef::new(&record[self.start..], self.format, self.placement(panel))
    }

    #[inline]
    fn placement(&self, panel: usize) -> Placement {
        let offset = panel * PANEL * PAGE_TOKENS;
        if self.order == Order::Transposed {
            let width = panel_range(panel, self.len).len();
            Placement { offset, shape: [PAGE_TOKENS, width], strides: [1, PAGE_TOKENS] }
        } else {
            let width = panel_range(panel, self.len.next_multiple_of(COLUMN_GROUP)).len();
            Placement { offset, shape: [PAGE_TOKENS, width], strides: [width, 1] }
        }
    }

    /// Stores `rows`, which is `[tokens, len]`, from the page's token `first`.
    pub(super) fn write(&self, record: &mut [u8], first: usize, rows: MatRef<'_>) {
        let tokens = rows.shape()[0];
        if self.order == Order::NibblePanels {
            let stored = cast_mut(&mut record[self.start..self.end()]);
            for token in 0..tokens {
                let words = rows.as_row(token).expect("words come in contiguous rows");
                self.write_nibbles(stored, first + token, words);
            }
            return;
        }
        for panel in 0..self.len.div_ceil(PANEL) {
            let part = rows.part(0..tokens, panel_range(panel, self.len));
            self.write_panel(record, panel, first, part);
        }
    }

    pub(super) fn write_panel(
        &self,
        record: &mut [u8],
        panel: usize,
        first: usize,
        rows: MatRef<'_>,
    ) {
        let [tokens, width] = rows.shape();
        let mut stored = MatMut::new(&mut record[self.start..], self.format, self.placement(panel));
        copy(rows, stored.part(first..first + tokens, 0..width));
    }

    /// The inverse of `write`.
    pub(super) fn read(&self, record: &[u8], first: usize, mut rows: MatMut<'_>) {
        let tokens = rows.as_ref().shape()[0];
        if self.order == Order::NibblePanels {
            for token in 0..tokens {
                let words = rows.as_row(token).expect("words come in contiguous rows");
                self.read_nibbles(self.elements(record), first + token, words);
            }
            return;
        }
        for panel in 0..self.len.div_ceil(PANEL) {
            let elements = panel_range(panel, self.len);
            let stored = self.panel(record, panel).part(first..first + tokens, 0..elements.len());
            copy(stored, rows.part(0..tokens, elements));
        }
    }

    /// The first word of a panel of nibbles, and its width.
    #[inline]
    pub(super) fn nibble_panel(&self, panel: usize) -> (usize, usize) {
        let padded = (self.len * PER_WORD).next_multiple_of(COLUMN_GROUP);
        (panel * PANEL * PAGE_TOKENS / PER_WORD, panel_range(panel, padded).len())
    }

    /// The first of the eight stored words that hold a token's `word`, and the token's bit in each.
    fn nibbles_of(&self, token: usize, word: usize) -> (usize, usize) {
        let element = word * PER_WORD;
        let (start, width) = self.nibble_panel(element / PANEL);
        (start + token / PER_WORD * width + element % PANEL, 4 * (token % PER_WORD))
    }

    fn write_nibbles(&self, stored: &mut [i32], token: usize, words: &[i32]) {
        for (index, word) in words.iter().enumerate() {
            let (start, bit) = self.nibbles_of(token, index);
            for (nibble, stored) in stored[start..][..PER_WORD].iter_mut().enumerate() {
                *stored = *stored & !(0xF << bit) | (word >> (4 * nibble) & 0xF) << bit;
            }
        }
    }

    fn read_nibbles(&self, stored: &[i32], token: usize, words: &mut [i32]) {
        for (index, word) in words.iter_mut().enumerate() {
            let (start, bit) = self.nibbles_of(token, index);
            let nibbles = stored[start..][..PER_WORD].iter().map(|stored| stored >> bit & 0xF);
            *word = nibbles.rfold(0, |word, nibble| word << 4 | nibble);
        }
    }
}
