//! Products in which each lane holds two 16-bit numbers along the depth. One instruction multiplies
//! both pairs and adds the products. The numbers are `i16`, or bf16.

mod amx;
mod bf16;
#[cfg(feature = "integers")]
mod int16;
mod kernels;

use std::marker::PhantomData;
use std::slice;

pub use amx::Bf16Tiles;
pub use bf16::Bf16Pairs;
use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
#[cfg(feature = "integers")]
pub use int16::Int16Pairs;
use kernels::{I32Vector, Interleaved, PairUnit, Pairing};
use tilewise_dtypes::Element;
use tilewise_dtypes::internal::{Format, cast_mut};
use tilewise_simd::{Lane, Simd, outline};
use tilewise_strided::{MatMut, MatRef, Placement, copy};

use crate::floats::ROWS_IN_L1;
use crate::loops::{Position, Tiles, for_each_tile_height};
use crate::prefetch::Policy;
use crate::prefetch::policy::Tall;
use crate::product::copy_blocks;
use crate::shape::TILE_ROWS;
use crate::{COLUMN_GROUP, Extent, Operands, PANEL, Prefetch, Product, Staging};

/// The rows of B in a block, which interleave to as many bytes as a block of `f32` has.
const DEPTH: usize = 2 * PANEL;

/// Two `T`, the first in the lower half.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Pair<T>(i32, PhantomData<T>);

// SAFETY: it is a transparent `i32`.
unsafe impl<T> Zeroable for Pair<T> {}
// SAFETY: it is a transparent `i32`, for which any bits are valid.
unsafe impl<T: Copy + 'static> Pod for Pair<T> {}

fn elements_of<T: Element>(rows: &mut [[Pair<T>; PANEL]]) -> &mut [T] {
    cast_mut::<i32, T>(cast_slice_mut(rows))
}

/// Packs A, and pads its depth with zeros to a `multiple`.
fn pack<T: Element>(
    a: MatRef<'_>,
    packed: &mut [[Pair<T>; PANEL]],
    stride: usize,
    multiple: usize,
) {
    let ([rows, depth], packed) = (a.shape(), elements_of(packed));
    copy_blocks(a, packed, DEPTH, stride);
    let padding = depth % DEPTH..(depth % DEPTH).next_multiple_of(multiple);
    if !padding.is_empty() {
        let last_block = packed[depth / DEPTH * stride * DEPTH..].chunks_exact_mut(DEPTH);
        last_block.take(rows).for_each(|row| row[padding.clone()].fill(T::default()));
    }
}

/// [`Product::multiply`] on one instruction.
fn multiply<'b, U: PairUnit, T: Element, P>(
    unit: U,
    parts: &[Extent],
    operands: Operands<'_, 'b, P>,
) where
    P: Product<PackedA = [Pair<T>; PANEL], Accumulator = U::Accumulator, B<'b> = MatRef<'b>>,
{
    let Operands { a, b, c, staging, prefetch } = operands;
    let b = PairBlock::new(unit, b, c.len(), staging);
    parts.iter().for_each(|extent| b.multiply(unit, extent, a, c, prefetch));
}

/// A block of B as the kernels take it.
#[derive(Clone, Copy)]
enum PairBlock<'a> {
    /// Whole pairs of contiguous rows, of whole column groups, in the unit's narrow format.
    InPlace(MatRef<'a>),
    /// With its depth in pairs, and its width.
    Interleaved(&'a [[i32; PANEL]; PANEL], [usize; 2]),
}

impl<'a> PairBlock<'a> {
    /// Reads `b` in place if there are too few `rows` of A to repay a copy, and otherwise
    /// interleaves it into `staging`.
    #[inline(always)]
    fn new<U: PairUnit>(unit: U, b: MatRef<'a>, rows: usize, staging: &'a mut Staging) -> Self {
        let [depth, width] = b.shape();
        assert!(depth <= DEPTH && width <= PANEL);
        let has_rows = b.strides()[1] == 1;
        let padded =
            if U::InPlace::IS_FULL_WIDTH { PANEL } else { width.next_multiple_of(COLUMN_GROUP) };
        let is_whole = depth % 2 == 0 && width == padded && has_rows;
        if rows <= U::MOST_ROWS_IN_PLACE && b.format() == U::NARROW_FORMAT && is_whole {
            return Self::InPlace(b);
        }
        Self::Interleaved(interleave_block(unit, b, staging), [depth.div_ceil(2), padded])
    }

    /// Computes `extent`, with its depth rounded outwards to whole pairs.
    #[inline(never)]
    fn multiply<U: PairUnit, T: Element>(
        self,
        unit: U,
        extent: &Extent,
        a: &[[Pair<T>; PANEL]],
        c: &mut [[U::Accumulator; PANEL]],
        prefetch: &mut Prefetch,
    ) {
        let depth = extent.depth.start / 2..extent.depth.end.div_ceil(2);
        let columns = if U::InPlace::IS_FULL_WIDTH { 0..PANEL } else { extent.columns.clone() };
        let extent = &Extent { depth, columns, ..extent.clone() };
        let (row, column) = (extent.depth.start, extent.columns.start);
        let shape = match self {
            Self::InPlace(b) => [b.shape()[0] / 2, b.shape()[1]],
            Self::Interleaved(_, shape) => shape,
        };
        let is_tall = extent.rows.len() > ROWS_IN_L1 && prefetch.fits::<Tall>();
        let (a, c) = (cast_slice(a), c.as_flattened_mut());
        let tiles = &mut Tiles::new(extent, a, shape, c, [PANEL; 2], prefetch);
        let (token, s) = (unit.token(), unit.tier());
        // SAFETY: each `b` is at the extent's corner, in a block of `shape` that `new` checked.
        unsafe {
            match self {
                Self::InPlace(b) => {
                    assert!(b.format() == U::NARROW_FORMAT);
                    let b = Pairing { start: b.as_ptr().cast(), stride: b.strides()[0], unit }
                        .moved(row, column);
                    for_each_tile_height!(U::Tier, extent.rows.len(), |ROWS, count| {
                        outline!(token, tiles.run::<_, _, U::InPlace, ROWS>(s, b, count))
                    });
                }
                Self::Interleaved(pairs, _) => {
                    let b = Interleaved { start: pairs.as_ptr().cast(), unit }.moved(row, column);
                    for_each_tile_height!(U::Tier, extent.rows.len(), |ROWS, count| {
                        if const { U::HAS_TALL_TILE && ROWS == TILE_ROWS } && is_tall {
                            outline!(token, tiles.run::<_, _, Tall, ROWS>(s, b, count))
                        } else {
                            outline!(token, tiles.run::<_, _, U::Interleaved, ROWS>(s, b, count))
                        }
                    });
                }
            }
        }
    }
}

/// Interleaves a block of any type and strides into `staging`.
#[inline(always)]
fn interleave_block<'s, U: PairUnit>(
    unit: U,
    b: MatRef<'_>,
    staging: &'s mut Staging,
) -> &'s mut [[i32; PANEL]; PANEL] {
    let [depth, width] = b.shape();
    let (pairs, spare) = staging.split::<i32, u32>();
    for first in (0..depth).step_by(PANEL) {
        let mut half = b.part(first..depth.min(first + PANEL), 0..width);
        if b.strides()[1] != 1 {
            let format = if b.format().is_float() { Format::F32 } else { b.format() };
            let placement = Placement { offset: 0, shape: half.shape(), strides: [PANEL, 1] };
            copy(half, MatMut::new(cast_slice_mut(spare), format, placement));
            half = MatRef::new(cast_slice(spare), format, placement);
        }
        unit.interleave(half, &mut pairs[first / 2..]);
    }
    pairs
}

/// Makes one row of `pairs` from each two of `b`, padded with zeros.
///
/// # Safety
///
/// `b` has contiguous rows of `T`.
unsafe fn interleave<U: PairUnit, T: Lane>(unit: U, b: MatRef<'_>, pairs: &mut [[i32; PANEL]]) {
    let (s, [depth, width], lanes) = (unit.tier(), b.shape(), <U::Tier>::LANES);
    let row = move |index: usize| -> &[T] {
        let start = b.as_ptr().cast::<T>().wrapping_add(index * b.strides()[0]);
        // SAFETY: `MatRef::new` checked the bounds of each row. The rows are contiguous and hold
        // `T`, by this function's safety condition.
        if index < depth { unsafe { slice::from_raw_parts(start, width) } } else { &[] }
    };
    outline!(unit.token(), {
        for (index, pairs) in pairs[..depth.div_ceil(2)].iter_mut().enumerate() {
            let (even, odd) = (row(2 * index), row(2 * index + 1));
            if let (Some(even), Some(odd)) =
                (even.first_chunk::<PANEL>(), odd.first_chunk::<PANEL>())
            {
                for lane in (0..PANEL).step_by(<U::Tier>::LANES) {
                    let paired: I32Vector<U> =
                        unit.pair(s.load(&even[lane..]), s.load(&odd[lane..]));
                    s.store_int(&mut pairs[lane..], paired);
                }
                continue;
            }
            for lane in (0..width.next_multiple_of(COLUMN_GROUP)).step_by(lanes) {
                let even = s.load(even.get(lane..).unwrap_or_default());
                let odd = s.load(odd.get(lane..).unwrap_or_default());
                s.store_int(&mut pairs[lane..], unit.pair(even, odd));
            }
        }
    })
}
