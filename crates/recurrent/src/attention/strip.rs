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

use tilewise_simd::{LINE, Lanewise, Simd, outline, prefetch_l2, with_tier};
use tilewise_strided::{MatMut, MatRef, copy};

use super::block::{Block, Origin};

/// The most columns in a strip, on any tier.
pub(super) const MAX_STRIP: usize = 32;
/// What is added to a decaying state, and to a prediction, so that neither becomes subnormal. It
/// turns a multiplication into a multiply-add, and so costs nothing.
const OFFSET: f32 = 1.0 / (1_u128 << 100) as f32;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Update {
    /// `d = beta (v - Sᵀk)`.
    Delta,
    /// `d = dt v`.
    Plain,
    /// `d` is known, and no output is wanted.
    Replay,
}

pub(super) fn run_all(
    block: &mut Block<'_>,
    update: Update,
    origin: Origin<'_>,
    state: MatMut<'_>,
    prefetch_inputs: &dyn Fn(usize),
) {
    with_tier!(|s| on_tier(s, block, update, origin, state, prefetch_inputs));
}

/// Picks the vectors in a strip. Two multiply-add ports with a latency of 4 need eight independent
/// accumulators, so with only two vectors the even and the odd rows are summed apart.
#[inline(always)]
fn on_tier<S: Simd>(
    s: S,
    block: &mut Block<'_>,
    update: Update,
    origin: Origin<'_>,
    state: MatMut<'_>,
    prefetch_inputs: &dyn Fn(usize),
) {
    if const { 2 * S::LANES == MAX_STRIP } {
        each_strip::<S, 2, 2>(s, block, update, origin, state, prefetch_inputs);
    } else {
        each_strip::<S, 4, 1>(s, block, update, origin, state, prefetch_inputs);
    }
}

fn each_strip<S: Simd, const VECTORS: usize, const CHAINS: usize>(
    s: S,
    block: &mut Block<'_>,
    update: Update,
    origin: Origin<'_>,
    mut state: MatMut<'_>,
    prefetch_inputs: &dyn Fn(usize),
) {
    let ([rows, columns], width) = (state.as_ref().shape(), VECTORS * S::LANES);
    assert!(rows == block.sizes.key_dim && block.strip.len() >= rows * width);
    // The worker's next task is most likely the next head, whose state follows this one.
    let (first, head_bytes) = match origin {
        Origin::Other(other) => (other.as_ptr(), span_of(&other)),
        _ => (state.as_ref().as_ptr(), span_of(&state.as_ref())),
    };
    for column in (0..columns).step_by(width) {
        let own = column..columns.min(column + width);
        let mut target = state.part(0..rows, own.clone());
        let source = match origin {
            Origin::Zeros => MatRef::zeros([rows, own.len()]),
            Origin::Same => target.as_ref(),
            Origin::Other(other) => other.part(0..rows, own.clone()),
        };
        let in_place = |matrix: MatRef<'_>| {
            let is_whole = matrix.shape()[1] == width && matrix.strides()[1] == 1;
            is_whole.then(|| Rows {
                start: matrix.as_ptr().cast_mut().cast(),
                stride: matrix.strides()[0],
            })
        };
        let (from, to) = (in_place(source), in_place(target.as_ref()));
        if from.is_none() {
            if own.len() < width {
                block.strip.fill(0.0);
            }
            copy(source, MatMut::rows(block.strip, source.shape(), width));
        }
        let scratch = Rows { start: block.strip.as_mut_ptr(), stride: width };
        let strip = Strip::<S, VECTORS, CHAINS> {
            s,
            column,
            memory: [from.unwrap_or(scratch), scratch, to.unwrap_or(scratch)],
            ahead: first.wrapping_add(head_bytes).wrapping_add(column * rows * size_of::<f32>()),
        };
        let prefetch_inputs = if column == 0 { prefetch_inputs } else { &|_| () };
        // SAFETY: `in_place` checked that a matrix has the strip's columns, the assertion covers
        // the rows and the scratch, and the target is a `MatMut`, which may be written.
        unsafe {
            match update {
                Update::Delta => outline!(s, strip.run::<true, true>(block, prefetch_inputs)),
                Update::Plain => outline!(s, strip.run::<false, true>(block, prefetch_inputs)),
                Update::Replay => outline!(s, strip.run::<false, false>(block, prefetch_inputs)),
            }
        }
        if to.is_none() {
            copy(MatRef::rows(block.strip, [rows, own.len()], width), target.reborrow());
        }
    }
}

/// The bytes of a whole head, even if the matrix is only some of its columns.
fn span_of(matrix: &MatRef<'_>) -> usize {
    let reach = |axis: usize| matrix.shape()[axis].wrapping_mul(matrix.strides()[axis]);
    reach(0).max(reach(1)).wrapping_mul(size_of::<f32>())
}

/// The rows of a strip, somewhere in memory.
#[derive(Clone, Copy)]
struct Rows {
    start: *mut f32,
    stride: usize,
}

impl Rows {
    #[inline(always)]
    fn row<S: Simd, const VECTORS: usize>(self, row: usize) -> *mut [S::F32; VECTORS] {
        self.start.wrapping_add(row * self.stride).cast()
    }
}

#[derive(Clone, Copy)]
struct Strip<S, const VECTORS: usize, const CHAINS: usize> {
    s: S,
    column: usize,
    /// Where the strip is before the block, between its tokens, and after it.
    memory: [Rows; 3],
    /// What the first token's pass prefetches, as many bytes as it reads.
    ahead: *const u8,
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
    /// # Safety
    ///
    /// Each of `memory` has the block's `key_dim` rows of `VECTORS` vectors, and the last two may be written.
    #[inline(always)]
    unsafe fn run<const DELTA: bool, const OUTPUT: bool>(
        self,
        block: &mut Block<'_>,
        prefetch_inputs: &dyn Fn(usize),
    ) {
        let Self { s, memory: [first, between, last], .. } = self;
        let (rows, tokens) = (block.sizes.key_dim, block.tokens);
        let mut prediction = [[s.splat(OFFSET); VECTORS]; CHAINS];
        if DELTA {
            each_row::<CHAINS, _>(
                [&block.decayed_keys[..rows]],
                #[inline(always)]
                |row, chain, [key]| {
                    // SAFETY: `first` has this row, by this method's safety condition.
                    let state = unsafe { first.row::<S, VECTORS>(row).read_unaligned() };
                    self.accumulate(&mut prediction[chain], *key, state);
                },
            );
        }
        for index in 0..tokens {
            prefetch_inputs(index);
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
                let row_bytes = size_of::<[S::F32; VECTORS]>();
                for line in 0..if PREFETCH { row_bytes.div_ceil(LINE) } else { 0 } {
                    prefetch_l2(self.ahead.wrapping_add(row * row_bytes + line * LINE));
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
