//! The kernel: one strip of a state's columns, through the tokens of a block.
//!
//! The columns of the state are independent, so a strip of 32 stays in L1: 16 KiB at a key size of
//! 128. Each token is then one pass over the strip, which also prepares the next token's `Sᵀk`:
//!
//! ```text
//! for each row i of the strip
//!     S[i] = decay[i] * S[i] + key[i] * d
//!     output += query[i] * S[i]
//!     prediction += next decay[i] * next key[i] * S[i]
//! ```
//!
//! That is four multiply-adds for one load and one store. The first token's prediction comes from a
//! pass of its own, which adds in the same order. So the bits do not depend on where a block starts.

use tilewise_simd::{LINE, Lanewise, Simd, prefetch_l2};
use tilewise_strided::MatRef;

use super::block::TokenBlock;
use crate::work::prefetch_row;

/// What is added to a decaying state, and to a prediction, so that neither becomes subnormal. It
/// turns a multiplication into a multiply-add, and so costs nothing.
const OFFSET: f32 = 1.0 / (1_u128 << 100) as f32;

/// The rows of a strip, somewhere in memory.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    pub(super) start: *mut f32,
    pub(super) stride: usize,
}

impl Rows {
    #[inline(always)]
    fn row<S: Simd, const VECTORS: usize>(self, row: usize) -> *mut [S::F32; VECTORS] {
        self.start.wrapping_add(row * self.stride).cast()
    }
}

#[derive(Clone, Copy)]
pub(super) struct Strip<S, const VECTORS: usize, const CHAINS: usize> {
    pub(super) s: S,
    pub(super) column: usize,
    /// Where the strip is before the block, between its tokens, and after it.
    pub(super) memory: [Rows; 3],
    /// What the first token prefetches: as many bytes as the strip has.
    pub(super) ahead: *const u8,
}

/// One token's part in the update. Each slice has an element for each row of the strip.
#[derive(Clone, Copy)]
struct Token<'a, V> {
    decays: &'a [f32],
    keys: &'a [f32],
    queries: &'a [f32],
    /// The next token's keys times its decays.
    next_keys: &'a [f32],
    is_decaying: bool,
    delta: V,
}

/// Calls `each` for every row with its index, its chain of accumulators, and its element of each of
/// the `inputs`, which have one length.
#[inline(always)]
fn each_row<const CHAINS: usize, const INPUTS: usize>(
    inputs: [&[f32]; INPUTS],
    mut each: impl FnMut(usize, usize, [&f32; INPUTS]),
) {
    let (rows, rounds) = (inputs[0].len(), inputs[0].len() / CHAINS);
    let whole = inputs.map(|input| &input.as_chunks::<CHAINS>().0[..rounds]);
    for round in 0..rounds {
        for chain in 0..CHAINS {
            each(round * CHAINS + chain, chain, whole.map(|input| &input[round][chain]));
        }
    }
    for row in rounds * CHAINS..rows {
        each(row, 0, inputs.map(|input| &input[row]));
    }
}

/// Sums over the rows of a strip, for each of its vectors.
type Accumulators<S, const VECTORS: usize, const CHAINS: usize> =
    [[<S as Lanewise>::F32; VECTORS]; CHAINS];

impl<S: Simd, const VECTORS: usize, const CHAINS: usize> Strip<S, VECTORS, CHAINS> {
    /// Takes the strip through the block. For every token it prefetches a row of each `upcoming` matrix.
    ///
    /// # Safety
    ///
    /// Each of `memory` has the block's `key_dim` rows of `VECTORS` vectors, and the last two may be written.
    #[inline(always)]
    pub(super) unsafe fn run<const DELTA: bool, const OUTPUT: bool>(
        self,
        block: &mut TokenBlock<'_>,
        upcoming: &[MatRef<'_>],
    ) {
        let Self { s, memory: [first, between, last], .. } = self;
        let (rows, tokens) = (block.sizes.key_dim, block.tokens);
        let mut prediction = [[s.splat(OFFSET); VECTORS]; CHAINS];
        if DELTA {
            each_row::<CHAINS, _>(
                [&block.decayed_keys[..rows]],
                #[inline(always)]
                |row, chain, [key]| {
                    self.prefetch_share::<DELTA>(row);
                    // SAFETY: `first` has this row, by this method's safety condition.
                    let state = unsafe { first.row::<S, VECTORS>(row).read_unaligned() };
                    self.accumulate(&mut prediction[chain], *key, state);
                },
            );
        }
        for index in 0..tokens {
            upcoming.iter().for_each(|rows| prefetch_row(rows, index));
            let at = index * block.sizes.value_stride() + self.column;
            let values = &mut block.values[at..];
            let token = Token {
                delta: self.delta::<DELTA, OUTPUT>(values, block.factors[index], prediction),
                decays: &block.decays[index * rows..][..rows],
                keys: &block.keys[index * rows..][..rows],
                queries: &block.queries[index * rows..][..rows],
                next_keys: &block.decayed_keys[(index + 1).min(tokens - 1) * rows..][..rows],
                is_decaying: block.is_decaying[index],
            };
            let to = if index + 1 == tokens { last } else { between };
            let output;
            // SAFETY: these are rows of `memory`, which this method's safety condition covers.
            [output, prediction] = unsafe {
                match index {
                    0 => self.pass::<DELTA, OUTPUT, true>(token, first, to),
                    _ => self.pass::<DELTA, OUTPUT, false>(token, between, to),
                }
            };
            for vector in 0..if OUTPUT { VECTORS } else { 0 } {
                s.store_whole(
                    &mut block.outputs[at + vector * S::LANES..],
                    Self::total(output, vector),
                );
            }
        }
    }

    /// Updates the strip for one token. Returns its output, and the next token's prediction.
    ///
    /// Each input is broadcast once and used for the whole row. If a store came between two uses, the
    /// compiler would have to load the input again.
    ///
    /// # Safety
    ///
    /// `from` and `to` have a row of `VECTORS` vectors for each of the token's keys, and `to` may be written.
    #[inline(always)]
    unsafe fn pass<const DELTA: bool, const OUTPUT: bool, const PREFETCH: bool>(
        self,
        token: Token<'_, [S::F32; VECTORS]>,
        from: Rows,
        to: Rows,
    ) -> [Accumulators<S, VECTORS, CHAINS>; 2] {
        let s = self.s;
        let offset = s.splat(if token.is_decaying { OFFSET } else { 0.0 });
        let mut output = [[s.splat(0.0); VECTORS]; CHAINS];
        let mut prediction = [[s.splat(OFFSET); VECTORS]; CHAINS];
        each_row::<CHAINS, _>(
            [token.decays, token.keys, token.queries, token.next_keys],
            #[inline(always)]
            |row, chain, [decay, key, query, next_key]| {
                if PREFETCH {
                    self.prefetch_share::<DELTA>(if DELTA { token.keys.len() + row } else { row });
                }
                // SAFETY: `from` has this row, by this method's safety condition.
                let mut state = unsafe { from.row::<S, VECTORS>(row).read_unaligned() };
                for vector in &mut state {
                    *vector = s.mul_add(s.splat(*decay), *vector, offset);
                }
                self.accumulate(&mut state, *key, token.delta);
                // SAFETY: so has `to`, which may be written.
                unsafe { to.row::<S, VECTORS>(row).write_unaligned(state) };
                if OUTPUT {
                    self.accumulate(&mut output[chain], *query, state);
                }
                if DELTA {
                    self.accumulate(&mut prediction[chain], *next_key, state);
                }
            },
        );
        [output, prediction]
    }

    /// Prefetches the part of the next head's state that goes with one row of a pass. The delta rule
    /// makes two passes for its first token, so each prefetches half, and memory is never idle.
    #[inline(always)]
    fn prefetch_share<const DELTA: bool>(self, index: usize) {
        let bytes = size_of::<[S::F32; VECTORS]>() / if DELTA { 2 } else { 1 };
        for line in 0..bytes.div_ceil(LINE) {
            prefetch_l2(self.ahead.wrapping_add(index * bytes + line * LINE));
        }
    }

    /// `sums += factor * row`.
    #[inline(always)]
    fn accumulate(self, sums: &mut [S::F32; VECTORS], factor: f32, row: [S::F32; VECTORS]) {
        let s = self.s;
        for vector in 0..VECTORS {
            sums[vector] = s.barrier(s.mul_add(s.splat(factor), row[vector], sums[vector]));
        }
    }

    /// Replaces one token's `v` by its `d`, and returns that.
    #[inline(always)]
    fn delta<const DELTA: bool, const OUTPUT: bool>(
        self,
        values: &mut [f32],
        factor: f32,
        prediction: Accumulators<S, VECTORS, CHAINS>,
    ) -> [S::F32; VECTORS] {
        let s = self.s;
        let mut delta = [s.splat(0.0); VECTORS];
        for vector in 0..VECTORS {
            let values = &mut values[vector * S::LANES..];
            delta[vector] = match (DELTA, OUTPUT) {
                (true, _) => {
                    (s.load_whole(values) - Self::total(prediction, vector)) * s.splat(factor)
                }
                (false, true) => s.load_whole(values) * s.splat(factor),
                (false, false) => s.load_whole(values),
            };
            s.store_whole(values, delta[vector]);
        }
        delta
    }

    #[inline(always)]
    fn total(chains: Accumulators<S, VECTORS, CHAINS>, vector: usize) -> S::F32 {
        if CHAINS == 1 { chains[0][vector] } else { chains[0][vector] + chains[CHAINS - 1][vector] }
    }
}
