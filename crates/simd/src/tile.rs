//! The register tile under GEMM and both products of attention.
//!
//! Operands are cut into blocks that are [`PANEL`] wide. A 64 x 64 block of B is 16 KiB as `f32`,
//! so it stays in the first-level cache while rows of A and C stream past it. Six rows by four
//! vectors take ten loads for 24 multiply-adds, which keeps two FMA ports busy.
//!
//! Each element of C is one chain of multiply-adds in the order of depth, started from zero and
//! then added to C. The tile's height and width never enter into it, and neither does whether B
//! was widened beforehand. That is what makes a row's bits independent of the other rows.

use crate::prefetch::prefetch_outer;
use crate::{Bf16, F16, Format, LINE, Lane, Lookahead, MAX_LANES, Simd, dispatch, prefetch};

/// The width of a block, and the row stride of A and C.
pub const PANEL: usize = 64;
/// The most rows in one tile.
pub const TILE_ROWS: usize = 6;
/// Widths are multiples of this on every tier.
pub const COLUMN_GROUP: usize = MAX_LANES;

/// The steps of depth in one turn of the inner loop.
const UNROLL: usize = 4;

/// A block of B.
#[derive(Clone, Copy, Debug)]
pub struct Panel<'a> {
    /// The elements, from the first that is used.
    pub bytes: &'a [u8],
    /// A float format or `I8`, which are widened; or `I32`, for which each element of A and B is a
    /// pair of `i16` and C holds the bits of `i32`.
    pub format: Format,
    /// The elements between rows.
    pub stride: usize,
}

/// The extent of one product.
#[derive(Clone, Copy, Debug)]
pub struct Tile {
    /// Rows of A and C, from 1 to [`TILE_ROWS`].
    pub rows: usize,
    /// Columns of A and rows of B, from 1 to [`PANEL`].
    pub depth: usize,
    /// Columns of B and C: a multiple of [`COLUMN_GROUP`], up to [`PANEL`].
    pub width: usize,
    /// Whether to add to C, rather than replace it.
    pub accumulate: bool,
}

/// Cuts `rows` into the fewest tiles, of nearly equal height: a short tile runs below peak.
#[inline]
pub fn row_tiles(rows: usize) -> impl ExactSizeIterator<Item = std::ops::Range<usize>> + Clone {
    let count = rows.div_ceil(TILE_ROWS);
    let height = if count <= 1 { rows } else { (rows as u32 / count as u32) as usize };
    let taller = rows - height * count;
    let start = move |tile: usize| tile * height + tile.min(taller);
    (0..count).map(move |tile| start(tile)..start(tile + 1))
}

/// `c = a * b`, or `c += a * b`, taking one turn of `ahead` on the way.
///
/// # Panics
///
/// If `tile` is out of range or an operand is too short for it.
#[inline(always)]
pub fn multiply(tile: Tile, a: &[f32], b: Panel<'_>, c: &mut [f32], ahead: &mut Lookahead) {
    let Tile { rows, depth, width, .. } = tile;
    assert!((1..=TILE_ROWS).contains(&rows) && (1..=PANEL).contains(&depth));
    assert!(width <= PANEL && width.is_multiple_of(COLUMN_GROUP) && b.stride <= PANEL);
    assert!(a.len() >= (rows - 1) * PANEL + depth && c.len() >= (rows - 1) * PANEL + width);
    assert!(b.bytes.len() >= ((depth - 1) * b.stride + width) * b.format.size());
    assert!(b.format != Format::I32 || b.stride == PANEL);
    assert!(b.bytes.as_ptr().addr() & (b.format.size() - 1) == 0);
    let (ahead, ahead_bytes) = ahead.take().unwrap_or((a.as_ptr().cast(), 0));
    let (a, c) = (a.as_ptr(), c.as_mut_ptr());
    run(
        b.format,
        &Checked { tile, a, b: b.bytes.as_ptr(), b_stride: b.stride, c, ahead, ahead_bytes },
    );
}

/// Operands that [`multiply`] has found long enough for `tile`, and B aligned.
struct Checked {
    tile: Tile,
    a: *const f32,
    b: *const u8,
    b_stride: usize,
    c: *mut f32,
    ahead: *const u8,
    ahead_bytes: usize,
}

/// How one kind of B is read and multiplied.
trait Kind {
    type B: Lane;
    /// Whether B comes from memory at the pace of the loop, rather than being reused from cache.
    /// If not, its stride is `PANEL`, which `multiply` and `run` see to.
    const STREAMED: bool;

    #[inline(always)]
    fn mul_add<S: Simd>(s: S, a: S::F32, b: S::F32, sum: S::F32) -> S::F32 {
        s.mul_add(a, b, sum)
    }

    #[inline(always)]
    fn add<S: Simd>(_: S, a: S::F32, b: S::F32) -> S::F32 {
        a + b
    }
}

struct Resident;
impl Kind for Resident {
    type B = f32;
    const STREAMED: bool = false;
}

struct Streamed<T>(T);
impl<T: Lane> Kind for Streamed<T> {
    type B = T;
    const STREAMED: bool = true;
}

struct Pairs;
impl Kind for Pairs {
    type B = f32;
    const STREAMED: bool = false;

    #[inline(always)]
    fn mul_add<S: Simd>(s: S, a: S::F32, b: S::F32, sum: S::F32) -> S::F32 {
        s.as_floats(s.dot_pairs(s.as_ints(a), s.as_ints(b)) + s.as_ints(sum))
    }

    #[inline(always)]
    fn add<S: Simd>(s: S, a: S::F32, b: S::F32) -> S::F32 {
        s.as_floats(s.as_ints(a) + s.as_ints(b))
    }
}

fn run(format: Format, on: &Checked) {
    match format {
        Format::F32 if on.b_stride == PANEL && on.ahead_bytes <= LINE * PANEL / 2 => {
            dispatch!(|s| by_height::<_, Resident>(s, on))
        }
        Format::F32 => dispatch!(|s| by_height::<_, Streamed<f32>>(s, on)),
        Format::F16 => dispatch!(|s| by_height::<_, Streamed<F16>>(s, on)),
        Format::Bf16 => dispatch!(|s| by_height::<_, Streamed<Bf16>>(s, on)),
        Format::I8 => dispatch!(|s| by_height::<_, Streamed<i8>>(s, on)),
        Format::I32 => dispatch!(|s| by_height::<_, Pairs>(s, on)),
        Format::U8 | Format::I16 => unreachable!("integer operands are paired first"),
    }
}

#[inline(always)]
fn by_height<S: Simd, K: Kind>(s: S, on: &Checked) {
    match on.tile.rows {
        1 => by_width::<S, K, 1>(s, on),
        2 => by_width::<S, K, 2>(s, on),
        3 => by_width::<S, K, 3>(s, on),
        4 => by_width::<S, K, 4>(s, on),
        5 => by_width::<S, K, 5>(s, on),
        _ => by_width::<S, K, 6>(s, on),
    }
}

/// Covers the width in the widest passes that the registers hold.
#[inline(always)]
fn by_width<S: Simd, K: Kind, const ROWS: usize>(s: S, on: &Checked) {
    let mut column = 0;
    while column < on.tile.width {
        let vectors = (on.tile.width - column) / S::LANES;
        column += if const { ROWS == 1 && S::LANES < MAX_LANES } && vectors >= 8 {
            pass::<S, K, ROWS, 8>(s, on, column)
        } else if const { ROWS <= 3 || S::REGISTERS >= 32 } && vectors >= 4 {
            pass::<S, K, ROWS, 4>(s, on, column)
        } else if const { S::LANES == MAX_LANES } && vectors == 3 {
            pass::<S, K, ROWS, 3>(s, on, column)
        } else if const { S::LANES < MAX_LANES } || vectors == 2 {
            pass::<S, K, ROWS, 2>(s, on, column)
        } else {
            pass::<S, K, ROWS, 1>(s, on, column)
        };
    }
}

/// Computes `VECTORS` vectors of every row from `column`, and returns how many columns that is.
#[inline(always)]
fn pass<S: Simd, K: Kind, const ROWS: usize, const VECTORS: usize>(
    s: S,
    on: &Checked,
    column: usize,
) -> usize {
    let Tile { depth, width, accumulate, .. } = on.tile;
    let columns = VECTORS * S::LANES;
    assert!(column + columns <= width);

    // Several streams, each in a page of its own, draw more bandwidth than one.
    let streams = if K::STREAMED { (columns * size_of::<K::B>()).div_ceil(LINE) } else { 1 };
    let bytes_per_column = if width == PANEL {
        on.ahead_bytes / PANEL
    } else {
        (on.ahead_bytes as u32 / width as u32) as usize
    };
    let stream_bytes = bytes_per_column * columns / streams;
    let ahead_step = if depth == PANEL {
        stream_bytes / PANEL
    } else {
        (stream_bytes as u32 / depth as u32) as usize
    };
    let mut ahead = on.ahead.wrapping_add(bytes_per_column * column);

    let mut sums = [[s.splat(0.0); VECTORS]; ROWS];
    let mut step = 0;
    // Unrolling matters when another hardware thread competes for the core's issue slots.
    while const { !K::STREAMED && ROWS >= 4 } && step + UNROLL <= depth {
        for half in [0, UNROLL / 2] {
            prefetch_outer(ahead.wrapping_add(half * ahead_step));
            if S::LANES == MAX_LANES {
                // The rows of C are needed at the end, and the rows after A's by the next tile.
                prefetch(on.c.wrapping_add((step + half) * ROWS));
                prefetch(on.a.wrapping_add((PANEL + step + half) * ROWS));
            }
        }
        for offset in 0..UNROLL {
            // SAFETY: the loop's condition covers the step, and the assertion the columns.
            unsafe { add_step::<S, K, ROWS, VECTORS>(s, on, step + offset, column, &mut sums) };
        }
        (step, ahead) = (step + UNROLL, ahead.wrapping_add(UNROLL * ahead_step));
    }
    for step in step..depth {
        for stream in 0..streams {
            prefetch(ahead.wrapping_add(stream * stream_bytes));
        }
        ahead = ahead.wrapping_add(ahead_step);
        // SAFETY: the loop's range covers the step, and the assertion the columns.
        unsafe { add_step::<S, K, ROWS, VECTORS>(s, on, step, column, &mut sums) };
    }

    // SAFETY: `multiply` checked `rows` rows of `width` in a slice that it borrows exclusively.
    let c =
        unsafe { std::slice::from_raw_parts_mut(on.c.add(column), (ROWS - 1) * PANEL + columns) };
    if accumulate {
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                sums[row][vector] =
                    K::add(s, sums[row][vector], s.load(&c[row * PANEL + vector * S::LANES..]));
            }
        }
    }
    for row in 0..ROWS {
        for vector in 0..VECTORS {
            s.store(&mut c[row * PANEL + vector * S::LANES..], sums[row][vector]);
        }
    }
    columns
}

/// Adds one step of depth to the sums.
///
/// # Safety
///
/// `step` is below the tile's depth, and `VECTORS` vectors from `column` lie within its width.
#[inline(always)]
unsafe fn add_step<S: Simd, K: Kind, const ROWS: usize, const VECTORS: usize>(
    s: S,
    on: &Checked,
    step: usize,
    column: usize,
    sums: &mut [[S::F32; VECTORS]; ROWS],
) {
    let stride = if K::STREAMED { on.b_stride } else { PANEL };
    let (b_row, mut b) =
        (on.b.cast::<K::B>().wrapping_add(step * stride + column), [s.splat(0.0); VECTORS]);
    for vector in 0..VECTORS {
        // SAFETY: `multiply` checked `depth` aligned rows of `width`, and the caller stays within them.
        let lanes = unsafe { std::slice::from_raw_parts(b_row.add(vector * S::LANES), S::LANES) };
        b[vector] = s.load(lanes);
    }
    for row in 0..ROWS {
        // SAFETY: `multiply` checked `rows` rows of `depth`, and `by_height` made `ROWS` equal `rows`.
        let a = s.splat(unsafe { on.a.add(row * PANEL + step).read() });
        for vector in 0..VECTORS {
            sums[row][vector] = K::mul_add(s, a, b[vector], sums[row][vector]);
        }
    }
}
