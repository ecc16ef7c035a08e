//! One query's products with keys and values that lie in plain rows, as `[token][head][element]`.
//!
//! The register tile needs K transposed, and takes one head at a time. But one head's rows are short
//! and far apart, so memory serves them at half its speed. These kernels take a *run* of 16 tokens for
//! several heads, and so read long contiguous parts of each token. Nothing is copied: a square of
//! `LANES x LANES` elements is loaded, transposed in registers if it holds keys, and multiplied.
//!
//! Each result is the same chain of multiply-adds as in the register tile, and so is bit-identical.

use tilewise_dtypes::internal::Format;
use tilewise_simd::{LINE, Lane, MAX_LANES, Simd, dispatch, lanes_of, prefetch_l2};
use tilewise_strided::with_float;

use crate::{COLUMN_GROUP, PANEL, panel_range};

/// The tokens in a run.
pub const RUN: usize = MAX_LANES;
/// The most query heads for one KV head. Each multiply-add here needs a load, so with more of them
/// the register tile is faster, in spite of its copy.
pub const MAX_GROUP: usize = 8;

/// A run of the keys or the values of some KV heads.
#[derive(Clone, Copy, Debug)]
pub struct RowRun<'a> {
    /// A float type.
    pub format: Format,
    /// The whole tensor.
    pub data: &'a [u8],
    /// The first element of each token's first head. A head's elements are contiguous.
    pub starts: [usize; RUN],
    /// The number of heads.
    pub heads: usize,
    /// The elements between them.
    pub head_stride: usize,
    /// The head size, which is whole column groups.
    pub dim: usize,
}

impl RowRun<'_> {
    /// Writes `queries * keysᵀ` to the 16 columns of `scores` from `column`, and prefetches `upcoming`.
    /// `scores` has an equal number of rows for each head, and `queries` is `[panel][row]`.
    pub fn score(
        &self,
        upcoming: &Self,
        queries: &[[f32; PANEL]],
        scores: &mut [[f32; PANEL]],
        column: usize,
    ) {
        with_float!(self.format, |T| {
            let keys = &Squares::<T>::new(self, upcoming);
            dispatch!(|s| score(s, keys, queries, scores, column))
        })
    }

    /// Adds `weights * values` to `acc`, and prefetches `upcoming`. The weights are the 16 columns
    /// from `column`, and `acc` is `[panel][row]`. Token `i` counts as zeros unless bit `i` of `visible` is set.
    pub fn add_weighted(
        &self,
        upcoming: &Self,
        (weights, column, visible): (&[[f32; PANEL]], usize, u16),
        acc: &mut [[f32; PANEL]],
    ) {
        with_float!(self.format, |T| {
            let values = &Squares::<T>::new(self, upcoming);
            dispatch!(|s| add_weighted(s, values, (weights, column, visible), acc))
        })
    }
}

/// A run whose bounds have been checked, and the run to prefetch while it is read.
struct Squares<'a, T> {
    run: &'a RowRun<'a>,
    rows: [*const T; RUN],
    upcoming: [*const u8; RUN],
    upcoming_head_bytes: usize,
}

impl<'a, T: Lane> Squares<'a, T> {
    /// Panics if a row lies outside the data.
    #[inline(always)]
    fn new(run: &'a RowRun<'a>, upcoming: &RowRun<'_>) -> Self {
        let (data, size) = (lanes_of::<T>(run.data), upcoming.format.size());
        let last_token = run.starts.into_iter().fold(0, usize::max);
        let last_head = (run.heads - 1).saturating_mul(run.head_stride);
        assert!(
            data[last_token..][last_head..].len() >= run.dim
                && run.dim.is_multiple_of(COLUMN_GROUP)
        );
        Self {
            run,
            rows: run.starts.map(|start| data.as_ptr().wrapping_add(start)),
            upcoming: upcoming
                .starts
                .map(|start| upcoming.data.as_ptr().wrapping_add(start * size)),
            upcoming_head_bytes: upcoming.head_stride.wrapping_mul(size),
        }
    }

    /// One vector from `element` of `head`, for each of the `LANES` tokens from `token`. At the start
    /// of each cache line, it prefetches the same place in the upcoming run. That goes to L2: tokens are
    /// often a power of two apart, and would then evict each other from one set of L1.
    #[inline(always)]
    fn load<S: Simd>(&self, s: S, [token, head, element]: [usize; 3]) -> [S::F32; MAX_LANES] {
        assert!(head < self.run.heads && element + S::LANES <= self.run.dim);
        if (element * size_of::<T>()).is_multiple_of(LINE) {
            let offset = head.wrapping_mul(self.upcoming_head_bytes) + element * size_of::<T>();
            for row in &self.upcoming[token..][..S::LANES] {
                prefetch_l2(row.wrapping_add(offset));
            }
        }
        let (rows, offset) =
            (&self.rows[token..][..S::LANES], head * self.run.head_stride + element);
        let mut square = [s.splat(0.0); MAX_LANES];
        for index in 0..S::LANES {
            // SAFETY: `new` checked every head of every token, and the assertion covers the vector.
            square[index] = unsafe { s.load_at(rows[index].add(offset)) };
        }
        square
    }
}

/// `acc + Σ factors[i] * square[i]`, in order.
#[inline(always)]
fn add_products<S: Simd>(
    s: S,
    mut acc: S::F32,
    factors: &[f32],
    square: &[S::F32; MAX_LANES],
) -> S::F32 {
    let factors = &factors[..S::LANES];
    for index in 0..S::LANES {
        acc = s.mul_add(s.splat(factors[index]), square[index], acc);
    }
    acc
}

#[inline(always)]
fn score<S: Simd, T: Lane>(
    s: S,
    keys: &Squares<'_, T>,
    queries: &[[f32; PANEL]],
    scores: &mut [[f32; PANEL]],
    column: usize,
) {
    let (RowRun { heads, dim, .. }, height) = (*keys.run, scores.len());
    let group = height / heads;
    for (head, scores) in scores.chunks_exact_mut(group).enumerate() {
        for panel in 0..dim.div_ceil(PANEL) {
            let queries = &queries[panel * height + head * group..][..group];
            for token in (0..RUN).step_by(S::LANES) {
                let acc = &mut [s.splat(0.0); MAX_GROUP][..group];
                for element in panel_range(panel, dim).step_by(S::LANES) {
                    let mut square = keys.load(s, [token, head, element]);
                    s.transpose(&mut square);
                    for (acc, query) in acc.iter_mut().zip(queries) {
                        *acc = add_products(s, *acc, &query[element % PANEL..], &square);
                    }
                }
                for (&acc, scores) in acc.iter().zip(&mut *scores) {
                    let scores = &mut scores[column + token..];
                    s.store_whole(scores, if panel > 0 { acc + s.load_whole(scores) } else { acc });
                }
            }
        }
    }
}

#[inline(always)]
fn add_weighted<S: Simd, T: Lane>(
    s: S,
    values: &Squares<'_, T>,
    (weights, column, visible): (&[[f32; PANEL]], usize, u16),
    acc: &mut [[f32; PANEL]],
) {
    let (RowRun { heads, dim, .. }, height) = (*values.run, weights.len());
    let group = height / heads;
    for (head, weights) in weights.chunks_exact(group).enumerate() {
        for token in (0..RUN).step_by(S::LANES) {
            for element in (0..dim).step_by(S::LANES) {
                let mut square = values.load(s, [token, head, element]);
                // A hidden token has a weight of zero, but its value may be NaN.
                if visible != u16::MAX {
                    for index in 0..S::LANES {
                        let is_visible = s
                            .bits_to_mask(u32::from(visible >> (token + index) & 1).wrapping_neg());
                        square[index] = s.select(is_visible, square[index], s.splat(0.0));
                    }
                }
                let acc = &mut acc[element / PANEL * height + head * group..][..group];
                for (acc, weights) in acc.iter_mut().zip(weights) {
                    let (acc, weights) = (&mut acc[element % PANEL..], &weights[column + token..]);
                    s.store_whole(acc, add_products(s, s.load_whole(acc), weights, &square));
                }
            }
        }
    }
}
