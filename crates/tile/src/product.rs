//! The interface between a driver, such as GEMM's or attention's, and a micro-kernel.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_mut, cast_slice, cast_slice_mut};
use tilewise_dtypes::Element;
use tilewise_dtypes::internal::Format;
use tilewise_simd::Cpu;
use tilewise_simd::amx::HostConfig;
use tilewise_strided::{MatMut, MatRef, copy};

use crate::{Blocking, Extent, PANEL, Prefetch, Region};

/// One way to multiply: a micro-kernel, with its packed form of A and its block sizes.
/// [`choose`](crate::choose) makes one.
pub trait Product: Copy + Sync {
    /// One row of A, for one block of depth.
    type PackedA: Pod + Send + Sync;
    /// An element of C before the epilogue.
    type Accumulator: Element + Pod;
    /// Some rows of one panel of B.
    type B<'a>: Copy;
    /// The block sizes.
    const BLOCKING: Blocking;

    /// Packs and rounds `a`, of any depth. Block `j` of row `i` goes to `packed[j * stride + i]`.
    /// `scales` has one for each row if the activations are [`Int16`](crate::Activations::Int16).
    fn pack_a(self, a: MatRef<'_>, scales: &[f32], packed: &mut [Self::PackedA], stride: usize);

    /// Saves any state of the thread that the kernel changes. A driver holds the result for one task.
    #[inline(always)]
    fn start_task(self) -> Option<HostConfig> {
        None
    }

    /// Computes some `parts` of `c = a * b` for one block.
    fn multiply(self, parts: &[Extent], operands: Operands<'_, '_, Self>);

    /// Multiplies all the blocks of one row by a whole panel, if that is faster than block by block,
    /// and says whether it did. The bits are the same either way.
    fn multiply_row(self, _operands: Operands<'_, '_, Self>) -> bool {
        false
    }
}

/// What a micro-kernel reads and writes.
#[expect(missing_debug_implementations, reason = "the operands are too large to print")]
pub struct Operands<'a, 'b, P: Product> {
    /// The packed rows of A.
    pub a: &'a [P::PackedA],
    /// A block of B, or a whole panel.
    pub b: P::B<'b>,
    /// The accumulators of each row.
    pub c: &'a mut [[P::Accumulator; PANEL]],
    /// Scratch for a converted copy of `b`.
    pub staging: &'a mut Staging,
    /// The memory to prefetch during the inner loops.
    pub prefetch: &'a mut Prefetch,
}

/// A product whose A can be packed in the memory where it was computed. Attention does so with its
/// softmax weights.
pub trait PacksInPlace: Product<Accumulator = f32> {
    /// The kernel takes depth in groups of this size, so it rounds both ends of an [`Extent`]'s
    /// depth outwards to a multiple of it.
    fn depth_multiple(self) -> usize;

    /// Replaces each row of floats by its packed form.
    fn pack_in_place(self, rows: &mut [RowSlot]);

    /// Zeroes one element of a packed row.
    fn zero(self, row: &mut RowSlot, index: usize) {
        RowSlot::floats(std::slice::from_mut(row))[0][index] = 0.0;
    }
}

/// Memory for one row of A, which holds either [`PANEL`] floats or what they were packed into.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct RowSlot([u32; PANEL]);

// SAFETY: it is a transparent array of integers, for which all zeros is valid.
unsafe impl Zeroable for RowSlot {}
// SAFETY: it is a transparent array of integers, for which any bits are valid.
unsafe impl Pod for RowSlot {}

impl RowSlot {
    /// The rows before they are packed.
    #[inline(always)]
    pub fn floats(rows: &mut [Self]) -> &mut [[f32; PANEL]] {
        cast_slice_mut(rows)
    }

    /// The rows after [`pack_in_place`](PacksInPlace::pack_in_place).
    #[inline(always)]
    pub fn packed<P: PacksInPlace>(rows: &[Self]) -> &[P::PackedA] {
        const { assert!(size_of::<P::PackedA>() == size_of::<Self>()) };
        cast_slice(rows)
    }
}

/// A panel of B, as the GEMM driver sees it: something to cut into blocks, and to prefetch.
pub trait Panel: Copy {
    /// The depth and the width.
    fn shape(&self) -> [usize; 2];
    /// Some rows of a whole panel, from the start of a block.
    fn block(self, depth: Range<usize>) -> Self;
    /// The memory that it takes.
    fn region(&self) -> Region;

    /// What to prefetch while `rows` rows of A, in `tiles` tiles, are multiplied by this block. The
    /// matrix is packed, so the next block follows this one in memory.
    fn prefetch_beyond(&self, rows: usize, tiles: usize) -> Prefetch;
}

impl Panel for MatRef<'_> {
    #[inline(always)]
    fn shape(&self) -> [usize; 2] {
        MatRef::shape(self)
    }

    #[inline(always)]
    fn block(self, depth: Range<usize>) -> Self {
        self.part(depth, 0..self.shape()[1])
    }

    #[inline(always)]
    fn region(&self) -> Region {
        Region::of(*self)
    }

    #[inline(always)]
    fn prefetch_beyond(&self, rows: usize, tiles: usize) -> Prefetch {
        let (core, region) = (Cpu::current().core, self.region());
        let distance = match (core.prefers_few_prefetches() && rows == 1, self.format()) {
            (true, Format::F32) => return Prefetch::none(),
            (true, Format::F16 | Format::Bf16) => core.prefetch_distance(),
            // The first tile reads the whole block, so the prefetch distance must be a whole block.
            _ => region.bytes(),
        };
        Prefetch::new(region.shifted(distance), tiles)
    }
}

/// The rows of [`Staging`] besides its block. Block weights need the most: 32 for a chunk's scales
/// and 68 to pad a narrow chunk of Q8_0.
const SPARE_ROWS: usize = 100;

/// A worker's memory for one block of B, in the form that a micro-kernel reads fastest.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(64))]
pub struct Staging([[u32; PANEL]; PANEL], [[u32; PANEL]; SPARE_ROWS]);

// SAFETY: it is arrays of integers, whose sizes are multiples of its alignment.
unsafe impl Zeroable for Staging {}
// SAFETY: it is arrays of integers with no padding, for which any bits are valid.
unsafe impl Pod for Staging {}

impl Staging {
    /// The block, and spare rows, each as any type of four bytes.
    #[inline(always)]
    pub fn split<T: Pod, U: Pod>(
        &mut self,
    ) -> (&mut [[T; PANEL]; PANEL], &mut [[U; PANEL]; SPARE_ROWS]) {
        (cast_mut(&mut self.0), cast_mut(&mut self.1))
    }

    /// The block alone.
    #[inline(always)]
    pub fn floats(&mut self) -> &mut [[f32; PANEL]; PANEL] {
        cast_mut(&mut self.0)
    }
}

/// Copies `a` into the layout of [`Product::pack_a`], converting it to `T`.
#[inline]
pub(crate) fn copy_blocks<T: Element>(
    a: MatRef<'_>,
    packed: &mut [T],
    depth: usize,
    stride: usize,
) {
    let [rows, len] = a.shape();
    let mut done = 0;
    if rows == 1 && len >= depth {
        done = len / depth;
        // If the blocks lie end to end, one long copy is faster.
        let width = if stride == 1 { done * depth } else { depth };
        let blocks = a.wrapped(width);
        copy(blocks, MatMut::rows(packed, blocks.shape(), stride * depth));
    }
    for block in done..len.div_ceil(depth) {
        let part = a.part(0..rows, block * depth..len.min((block + 1) * depth));
        copy(part, MatMut::rows(&mut packed[block * stride * depth..], part.shape(), depth));
    }
}
