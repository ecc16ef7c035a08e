//! Pairs of bf16 on AMX.
//!
//! Packed rows of A and an interleaved block of B already have the layouts that `tdpbf16ps` takes.
//! One pass holds 32 x 32 of C in four tile registers, and loads two of A and two of B for every 32
//! of depth:
//!
//! ```text
//!            LEFT_B      RIGHT_B
//! UPPER_A    UPPER_LEFT  UPPER_RIGHT
//! LOWER_A    LOWER_LEFT  LOWER_RIGHT
//! ```
//!
//! A row's bits depend on where the depth is cut, but not on the height of a register. So every
//! height runs here, even one row, and the depth is always cut at multiples of 32.

use std::ops::Range;

use tilewise_dtypes::bf16;
use tilewise_simd::amx::{HostConfig, TILE, TileConfig, TileUnit};
use tilewise_simd::{Bf16Unit, with_tile_unit};
use tilewise_strided::MatRef;

use super::bf16::Bf16PairUnit;
use super::{Bf16Pairs, DEPTH, Pair, interleave_block, pack};
use crate::{Blocking, Extent, Operands, PANEL, PacksInPlace, Prefetch, Product, RowSlot};

const UPPER_LEFT: usize = 0;
const UPPER_RIGHT: usize = 1;
const LOWER_LEFT: usize = 2;
const LOWER_RIGHT: usize = 3;
const UPPER_A: usize = 4;
const LOWER_A: usize = 5;
const LEFT_B: usize = 6;
const RIGHT_B: usize = 7;

/// The rows and the columns of a pass, and the depth of one instruction.
const PASS: usize = 2 * TILE;
/// The bytes between rows, in A, B and C alike.
const STRIDE: usize = 4 * PANEL;

/// Floats times floats or `i8`, both rounded to bf16, on the matrix unit.
#[derive(Clone, Copy, Debug)]
pub struct Bf16Tiles(pub(crate) Bf16Unit);

impl Product for Bf16Tiles {
    type PackedA = [Pair<bf16>; PANEL];
    type Accumulator = f32;
    type B<'a> = MatRef<'a>;
    /// A strip is whole passes, so that only the last one changes the tile configuration. The unit
    /// does about eight times the work of the vectors in the same time, which sets the grain.
    const BLOCKING: Blocking =
        Blocking { tile_rows: PASS, strip_rows: 8 * PASS, grain: 4_000_000, ..Bf16Pairs::BLOCKING };

    fn pack_a(self, a: MatRef<'_>, _: &[f32], packed: &mut [Self::PackedA], stride: usize) {
        pack(a, packed, stride, PASS);
    }

    fn start_task(self) -> Option<HostConfig> {
        Some(HostConfig::save(self.0))
    }

    fn multiply(self, parts: &[Extent], operands: Operands<'_, '_, Self>) {
        let Operands { a, b, c, staging, prefetch } = operands;
        let [depth, width] = b.shape();
        with_tile_unit!(self.0, |t, d| {
            let b = interleave_block(Bf16PairUnit(d), b, staging);
            b[depth.div_ceil(2)..depth.next_multiple_of(PASS) / 2].fill([0; PANEL]);
            for extent in in_whole_passes(parts, width) {
                multiply_extent(t, &extent, a, b, c, prefetch);
            }
        });
    }
}

impl PacksInPlace for Bf16Tiles {
    #[inline]
    fn depth_multiple(self) -> usize {
        PASS
    }

    fn pack_in_place(self, rows: &mut [RowSlot]) {
        Bf16Pairs(self.0).pack_in_place(rows);
    }

    fn zero(self, row: &mut RowSlot, index: usize) {
        Bf16Pairs(self.0).zero(row, index);
    }
}

/// Rounds the depth and the columns of each part outwards, and joins neighbours that then agree.
/// Under a causal mask, the eleven parts of a diagonal block become two.
fn in_whole_passes(parts: &[Extent], width: usize) -> impl Iterator<Item = Extent> {
    let outwards =
        |range: &Range<usize>| range.start / PASS * PASS..range.end.next_multiple_of(PASS);
    let rounded = parts.iter().map(move |part| {
        let Range { start, end } = outwards(&part.columns);
        Extent { depth: outwards(&part.depth), columns: start..end.min(width), ..part.clone() }
    });
    let mut rounded = rounded.peekable();
    std::iter::from_fn(move || {
        let mut joined = rounded.next()?;
        while let Some(next) = rounded.next_if(|next| joined.is_continued_by(next)) {
            joined.rows.end = next.rows.end;
        }
        Some(joined)
    })
}

/// `extent` is one of [`in_whole_passes`]. Panics if an operand is too small for it.
fn multiply_extent(
    t: impl TileUnit,
    Extent { rows, depth, columns, accumulate }: &Extent,
    a: &[[Pair<bf16>; PANEL]],
    b: &[[i32; PANEL]; PANEL],
    c: &mut [[f32; PANEL]],
    prefetch: &mut Prefetch,
) {
    assert!(depth.end <= DEPTH && depth.start.is_multiple_of(PASS));
    assert!(columns.end <= PANEL && columns.start.is_multiple_of(PASS));
    let pairs = (depth.start / 2..depth.end / 2).step_by(TILE);
    let mut steps_left = rows.len().div_ceil(PASS) * columns.len().div_ceil(PASS) * pairs.len();
    for (a, c) in a[rows.clone()].chunks(PASS).zip(c[rows.clone()].chunks_mut(PASS)) {
        let has_lower = a.len() > TILE;
        let (upper, lower) = (a.len().min(TILE), a.len().saturating_sub(TILE).max(1));
        t.configure(&TileConfig::new([upper, upper, lower, lower, upper, lower, TILE, TILE]));
        let (a, b, c) =
            (a.as_ptr().cast::<u8>(), b.as_ptr().cast::<u8>(), c.as_mut_ptr().cast::<u8>());
        let at = |row: usize, word: usize| row * STRIDE + 4 * word;
        for column in columns.clone().step_by(PASS) {
            let has_right = column + TILE < columns.end;
            // Evaluates `body` for each register of C that is in use.
            macro_rules! each_of_c {
                (|$C:ident, $offset:ident| $body:expr) => {
                    each_of_c!($C, $offset, $body; UPPER_LEFT 0 0, UPPER_RIGHT 0 1, LOWER_LEFT 1 0, LOWER_RIGHT 1 1)
                };
                ($C:ident, $offset:ident, $body:expr; $($register:ident $down:literal $right:literal),+) => {
                    $(if ($down == 0 || has_lower) && ($right == 0 || has_right) {
                        const $C: usize = $register;
                        let $offset = at($down * TILE, column + $right * TILE);
                        $body;
                    })+
                };
            }
            // SAFETY: the configuration above gives the registers of A and C the rows that `a` and
            // `c` have, and those of B 16 rows. The assertions keep every 16 words within a row of
            // 64, and every 16 pairs within the 64 rows of `b`.
            unsafe {
                each_of_c!(|C, offset| match accumulate {
                    true => t.load::<C>(c.add(offset), STRIDE),
                    false => t.zero::<C>(),
                });
                for pair in pairs.clone() {
                    t.load::<UPPER_A>(a.add(at(0, pair)), STRIDE);
                    t.load::<LEFT_B>(b.add(at(pair, column)), STRIDE);
                    t.multiply::<UPPER_LEFT, UPPER_A, LEFT_B>();
                    if has_right {
                        t.load::<RIGHT_B>(b.add(at(pair, column + TILE)), STRIDE);
                        t.multiply::<UPPER_RIGHT, UPPER_A, RIGHT_B>();
                    }
                    if has_lower {
                        t.load::<LOWER_A>(a.add(at(TILE, pair)), STRIDE);
                        t.multiply::<LOWER_LEFT, LOWER_A, LEFT_B>();
                    }
                    if has_lower && has_right {
                        t.multiply::<LOWER_RIGHT, LOWER_A, RIGHT_B>();
                    }
                    prefetch.issue_share(steps_left);
                    steps_left -= 1;
                }
                each_of_c!(|C, offset| t.store::<C>(c.add(offset), STRIDE));
            }
        }
    }
}
