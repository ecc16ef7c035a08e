//! Rotary position embeddings.

mod scaling;

pub use scaling::Yarn;
use tilewise_dtypes::internal::{reserve, same_len};
use tilewise_dtypes::{AnyFloat, Result, ViewMut, ensure};
use tilewise_simd::math::sin_cos_of_product;
use tilewise_simd::{MAX_LANES, Simd, dispatch, each_vector};
use tilewise_strided::{MatMut, MatRef, Placement, RawMut, copy};

use crate::work::Batches;

/// Rounding a frequency and an angle to `f64` moves an angle of this size by a few millionths.
const MAX_ANGLE: f64 = (1_u64 << 34) as f64;

/// Rotates pairs of each head's dimensions by `position * frequency`.
///
/// Angles are formed and reduced in `f64`, so position 2^28 is as accurate as a near one. There is
/// no table. Dimensions beyond the pairs are left alone.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Rotary {
    frequencies: Vec<f64>,
    interleaved: bool,
    magnitude: f32,
    /// The positions that a token has, and which of them each pair takes if there are several.
    axes: usize,
    axis_of_pair: Vec<usize>,
}

impl Rotary {
    /// Rotates the first `dims` dimensions, with the frequencies `base^(-2i / dims)`. Pair `i` is
    /// `(i, i + dims / 2)`, as in Llama and GPT-NeoX.
    ///
    /// # Errors
    ///
    /// If `dims` is odd, or `base` is not positive and finite.
    pub fn new(dims: usize, base: f64) -> Result<Self> {
        ensure!(dims.is_multiple_of(2), Shape, "dims is {dims}, but it must be even");
        ensure!(
            base > 0.0 && base.is_finite(),
            Parameter,
            "base is {base}, but it must be positive and finite"
        );
        let mut frequencies = Vec::new();
        reserve(&mut frequencies, dims / 2)?;
        frequencies.extend((0..dims / 2).map(|pair| base.powf(-2.0 * pair as f64 / dims as f64)));
        Self::from_frequencies(frequencies)
    }

    /// Rotates one pair for each frequency, in radians a position. Any scaling can be made so.
    ///
    /// # Errors
    ///
    /// If a frequency is not finite.
    pub fn from_frequencies(frequencies: Vec<f64>) -> Result<Self> {
        for (pair, frequency) in frequencies.iter().enumerate() {
            ensure!(
                frequency.is_finite(),
                Parameter,
                "frequencies[{pair}] is {frequency}, but it must be finite"
            );
        }
        Ok(Self {
            frequencies,
            interleaved: false,
            magnitude: 1.0,
            axes: 1,
            axis_of_pair: Vec::new(),
        })
    }

    /// Makes pair `i` the neighbours `(2i, 2i + 1)`, as in GPT-J.
    pub fn interleaved(self) -> Self {
        Self { interleaved: true, ..self }
    }

    /// Multiplies the rotated dimensions by `magnitude`, in place of any that a scaling chose.
    ///
    /// # Errors
    ///
    /// Unless it is positive and finite.
    pub fn with_magnitude(self, magnitude: f64) -> Result<Self> {
        let narrow = magnitude as f32;
        ensure!(
            narrow > 0.0 && narrow.is_finite(),
            Parameter,
            "magnitude is {magnitude}, but it must be positive and finite"
        );
        Ok(Self { magnitude: narrow, ..self })
    }

    /// Gives each token a position on each of several axes, such as time, height and width. The
    /// first `sections[0]` pairs take the first position, the next `sections[1]` the second, and so
    /// on, as in Qwen2-VL.
    ///
    /// # Errors
    ///
    /// Unless the sections add up to the number of pairs.
    pub fn with_sections(self, sections: &[usize]) -> Result<Self> {
        let mut axes =
            sections.iter().enumerate().flat_map(|(axis, &len)| std::iter::repeat_n(axis, len));
        self.with_axes(sections, |_| axes.next().unwrap_or(0))
    }

    /// Like [`with_sections`](Self::with_sections), with the axes taking the pairs in turn, as in
    /// Qwen3-VL and Qwen3.5. Once an axis has had its section, the first axis takes its turns.
    ///
    /// # Errors
    ///
    /// As that.
    pub fn with_interleaved_sections(self, sections: &[usize]) -> Result<Self> {
        let axes = sections.len();
        self.with_axes(
            sections,
            |pair| if pair / axes < sections[pair % axes] { pair % axes } else { 0 },
        )
    }

    fn with_axes(self, sections: &[usize], axis_of: impl FnMut(usize) -> usize) -> Result<Self> {
        let (pairs, total) =
            (self.frequencies.len(), sections.iter().copied().fold(0, usize::saturating_add));
        ensure!(
            total == pairs && !sections.is_empty(),
            Shape,
            "sections is {sections:?}, but there are {pairs} pairs"
        );
        let mut axis_of_pair = Vec::new();
        reserve(&mut axis_of_pair, pairs)?;
        axis_of_pair.extend((0..pairs).map(axis_of));
        Ok(Self { axes: sections.len(), axis_of_pair, ..self })
    }

    /// The factor on the rotated dimensions.
    pub fn magnitude(&self) -> f64 {
        self.magnitude.into()
    }

    /// The frequency of each pair.
    pub fn frequencies(&self) -> &[f64] {
        &self.frequencies
    }

    /// Rotates `x`, which is `[tokens, heads, head_dim]`, with a position for each token. With
    /// [several axes](Self::with_sections), `positions` is `[tokens, axes]`.
    ///
    /// # Errors
    ///
    /// If `x` has another rank or too few dimensions, `positions` has another length, or an angle is
    /// beyond 2^34 radians.
    pub fn run_in_place<T: AnyFloat>(&self, x: ViewMut<'_, T>, positions: &[usize]) -> Result<()> {
        self.run_raw(RawMut::new(x), positions)
    }

    fn run_raw(&self, x: RawMut<'_>, positions: &[usize]) -> Result<()> {
        let shape = x.shape();
        let strides = x.layout().strides();
        let dims = 2 * self.frequencies.len();
        ensure!(
            shape.len() == 3 && shape[2] >= dims,
            Shape,
            "x has shape {shape:?}, but [tokens, heads, at least {dims}] is expected"
        );
        same_len("positions", positions.len(), shape[0].saturating_mul(self.axes))?;
        let fastest = self.frequencies.iter().fold(0.0, |fastest, f| f.abs().max(fastest));
        let last = positions.iter().copied().max().unwrap_or(0);
        ensure!(
            last as f64 * fastest <= MAX_ANGLE,
            Overflow,
            "positions has {last}, whose angle at the frequency {fastest} is beyond 2^34"
        );
        let heads = shape[1];
        let padded = dims + 2 * MAX_LANES;
        if heads * dims == 0 {
            return Ok(());
        }
        Batches::new(shape[0], heads * dims).run_with_scratch(3 * padded, &|scratch, tokens| {
            let (cosines, scratch) = scratch.split_at_mut(padded);
            let (sines, wide) = scratch.split_at_mut(padded);
            for token in tokens {
                dispatch!(|s| self.angles(
                    s,
                    &positions[token * self.axes..][..self.axes],
                    cosines,
                    sines
                ));
                // SAFETY: each token is in one batch, and the view does not overlap itself.
                let mut rows = unsafe {
                    x.matrix(Placement {
                        offset: token * strides[0],
                        shape: [heads, dims],
                        strides: [strides[1], strides[2]],
                    })
                };
                for head in 0..heads {
                    if let Some(row) = rows.as_row(head) {
                        self.rotate(row, cosines, sines);
                    } else {
                        let wide = &mut wide[..dims];
                        copy(rows.as_ref().part(head..head + 1, 0..dims), MatMut::row(wide));
                        self.rotate(wide, cosines, sines);
                        copy(MatRef::row(wide), rows.part(head..head + 1, 0..dims));
                    }
                }
            }
        })
    }

    #[inline(always)]
    fn angles<S: Simd>(&self, s: S, positions: &[usize], cosines: &mut [f32], sines: &mut [f32]) {
        for (vector, frequencies) in self.frequencies.chunks(S::LANES).enumerate() {
            let mut padded = [0.0; MAX_LANES];
            padded[..frequencies.len()].copy_from_slice(frequencies);
            let axes = self.axis_of_pair.iter().skip(vector * S::LANES).take(S::LANES);
            padded.iter_mut().zip(axes).for_each(|(angle, &axis)| *angle *= positions[axis] as f64);
            let factor = if self.axis_of_pair.is_empty() { positions[0] as f64 } else { 1.0 };
            let (sine, cosine) = sin_cos_of_product(s, factor, &padded);
            s.store(&mut sines[vector * S::LANES..], sine * s.splat(self.magnitude));
            s.store(&mut cosines[vector * S::LANES..], cosine * s.splat(self.magnitude));
        }
    }

    fn rotate(&self, row: &mut [f32], cosines: &[f32], sines: &[f32]) {
        if self.interleaved {
            dispatch!(|_s| {
                for (([u, v], cos), sin) in row.as_chunks_mut().0.iter_mut().zip(cosines).zip(sines)
                {
                    (*u, *v) = (*u * cos - *v * sin, *v * cos + *u * sin);
                }
            });
        } else {
            dispatch!(|s| rotate_halves(s, row, cosines, sines));
        }
    }
}

#[inline(always)]
fn rotate_halves<S: Simd>(s: S, row: &mut [f32], cosines: &[f32], sines: &[f32]) {
    let (first, second) = row.split_at_mut(row.len() / 2);
    each_vector!(S, first.len(), |lanes| {
        let u = s.load(&first[lanes()]);
        let v = s.load(&second[lanes()]);
        let cos = s.load(&cosines[lanes()]);
        let sin = s.load(&sines[lanes()]);
        s.store(&mut first[lanes()], u * cos - v * sin);
        s.store(&mut second[lanes()], v * cos + u * sin);
    });
}
