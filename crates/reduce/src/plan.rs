//! Mapping a reduction over any axes of any view on to one of two loops. As in YNNPACK, the *tiled*
//! loop reduces along rows, and the *streaming* loop down columns.

use std::ops::Range;

use tilewise_dtypes::internal::{Layout, same_shape};
use tilewise_dtypes::{MAX_RANK, Result, ensure};
use tilewise_strided::{Axis, merge_axes};

/// The elements that the tiled loop takes at once.
pub(crate) const ROW_CHUNK: usize = 4096;
/// The rows, and the most columns, that the streaming loop takes at once.
pub(crate) const STREAM_ROWS: usize = 16;
const STREAM_COLUMNS: usize = 8192;
/// A task has at least this many chunks of those sizes.
const MIN_CHUNKS: usize = 16;
/// An input below `LARGE_INPUT` elements is cut into tiles of this many columns, so that there are
/// enough tasks.
const FEW_COLUMNS: usize = 2048;
const LARGE_INPUT: usize = 1 << 24;
/// The most bytes of running totals: the size of L1.
pub(crate) const TOTALS_BYTES: usize = 32 << 10;
/// The least elements in a task. 512 KiB of `f32` takes about 10 µs from L2.
pub(crate) const GRAIN: usize = 1 << 17;
/// A long reduction with few outputs is cut until there are this many tasks. It is a constant so
/// that the order of additions never depends on the threads.
pub(crate) const MIN_TASKS: usize = 128;

/// Axes from the innermost outwards. There is always at least one. Their strides are in the input
/// and in two more places: the outputs if they are kept, and the row-major index if they are reduced.
#[derive(Debug)]
pub(crate) struct Axes {
    axes: [Axis; MAX_RANK],
    len: usize,
}

impl Axes {
    fn new(axes: &mut [Axis]) -> Self {
        let (axes, len) = merge_axes(axes);
        Self { axes, len: len.max(1) }
    }

    #[inline]
    pub(crate) fn inner(&self) -> Axis {
        self.axes[0]
    }

    pub(crate) fn count(&self) -> usize {
        self.axes[..self.len].iter().map(|axis| axis.extent).product()
    }

    /// How many pieces there are when the inner axis is cut into runs of `run`.
    fn pieces(&self, run: usize) -> usize {
        self.inner().extent.div_ceil(run)
            * self.axes[1..self.len].iter().map(|axis| axis.extent).product::<usize>()
    }

    /// The offsets of one such piece, and its length.
    #[inline]
    fn piece(&self, run: usize, mut index: usize) -> ([usize; 3], usize) {
        let inner = self.inner();
        let mut outer = 0;
        if self.len > 1 {
            let runs = inner.extent.div_ceil(run);
            outer = index / runs;
            index %= runs;
        }
        let mut offsets = inner.strides.map(|stride| stride * index * run);
        for axis in &self.axes[1..self.len] {
            offsets = std::array::from_fn(|i| offsets[i] + outer % axis.extent * axis.strides[i]);
            outer /= axis.extent;
        }
        (offsets, run.min(inner.extent - index * run))
    }
}

#[derive(Debug)]
pub(crate) struct LoopPlan {
    pub(crate) kept: Axes,
    pub(crate) reduced: Axes,
    /// Whether lanes are outputs (down columns), rather than parts of one output (along rows).
    pub(crate) streaming: bool,
    /// The outputs in a tile, and the number of tiles.
    pub(crate) width: usize,
    pub(crate) tiles: usize,
    /// The most elements of one output's reduction that a kernel takes at once.
    chunk_len: usize,
    /// The number of chunks in one output's reduction, and of tasks that share them.
    chunks: usize,
    pub(crate) parts: usize,
}

impl LoopPlan {
    pub(crate) fn new(
        axes: &[usize],
        input: &Layout,
        outputs: [&Layout; 2],
        indexed: bool,
        total_size: usize,
    ) -> Result<Self> {
        let rank = input.shape().len();
        for (i, axis) in axes.iter().enumerate() {
            ensure!(*axis < rank, Index, "axes names axis {axis}, but x has {rank} axes");
            ensure!(!axes[..i].contains(axis), Index, "axes names axis {axis} twice");
        }
        let out_strides = [
            strides_at_input_rank(axes, input, outputs[0])?,
            strides_at_input_rank(axes, input, outputs[1])?,
        ];
        let mut kept = [Axis::UNIT; MAX_RANK];
        let mut reduced = [Axis::UNIT; MAX_RANK];
        let mut index_stride = usize::from(indexed);
        for axis in (0..rank).rev() {
            let extent = input.shape()[axis];
            let stride = input.strides()[axis];
            if axes.contains(&axis) {
                reduced[axis] = Axis { extent, strides: [stride, index_stride, 0] };
                index_stride *= extent;
            } else {
                kept[axis] =
                    Axis { extent, strides: [stride, out_strides[0][axis], out_strides[1][axis]] };
            }
        }
        // Longer contiguous runs are read faster from memory.
        let wide = STREAM_COLUMNS.min(TOTALS_BYTES / total_size);
        let columns = if input.count() >= LARGE_INPUT { wide } else { FEW_COLUMNS };
        Ok(Self::cut(Axes::new(&mut kept[..rank]), Axes::new(&mut reduced[..rank]), columns))
    }

    fn cut(kept: Axes, reduced: Axes, columns: usize) -> Self {
        let across = kept.inner();
        let along = reduced.inner();
        // A short row would spend its time folding lanes, so it is transposed and streamed.
        let streaming = along.extent < STREAM_ROWS
            || (across.extent >= 4 && (1..along.strides[0]).contains(&across.strides[0]));
        let width = if streaming { columns } else { (GRAIN / reduced.count().max(1)).max(1) };
        let tiles = kept.pieces(width);
        let chunk_len = if streaming { STREAM_ROWS } else { ROW_CHUNK };
        let chunks = reduced.pieces(chunk_len);
        let worth = width.min(across.extent) * reduced.count() / GRAIN;
        let parts = (MIN_TASKS / tiles.max(1)).min(worth).min(chunks / MIN_CHUNKS).max(1);
        Self { kept, reduced, streaming, width, tiles, chunk_len, chunks, parts }
    }

    /// Whether the kernels can read the input where it lies. If not, each chunk is gathered first.
    #[inline]
    pub(crate) fn is_in_place(&self) -> bool {
        if self.streaming { &self.kept } else { &self.reduced }.inner().strides[0] == 1
    }

    /// Joins chunks that need no gathering, which leaves at least one for each task. A chunk of bytes is
    /// otherwise so short that the calls take a tenth of the time.
    pub(crate) fn lengthen_chunks(&mut self) {
        if self.is_in_place() {
            self.chunk_len *= MIN_CHUNKS;
            self.chunks = self.reduced.pieces(self.chunk_len);
        }
    }

    /// The offsets of a tile's first output, and how many outputs it has.
    #[inline]
    pub(crate) fn tile(&self, tile: usize) -> ([usize; 3], usize) {
        self.kept.piece(self.width, tile)
    }

    /// The chunks of one part.
    #[inline]
    pub(crate) fn part(&self, part: usize) -> Range<usize> {
        let start =
            |part: usize| self.chunks / self.parts * part + part.min(self.chunks % self.parts);
        start(part)..start(part + 1)
    }

    /// A chunk's offset in the input, its first row-major index, and its length.
    #[inline]
    pub(crate) fn chunk(&self, chunk: usize) -> (usize, usize, usize) {
        let ([offset, index, _], len) = self.reduced.piece(self.chunk_len, chunk);
        (offset, index, len)
    }
}

fn strides_at_input_rank(
    axes: &[usize],
    input: &Layout,
    out: &Layout,
) -> Result<[usize; MAX_RANK]> {
    let keeps_axes = out.shape().len() == input.shape().len();
    let mut shape = [1; MAX_RANK];
    let mut strides = [0; MAX_RANK];
    let mut rank = 0;
    for (axis, &extent) in input.shape().iter().enumerate() {
        if !axes.contains(&axis) {
            shape[rank] = extent;
            strides[axis] = out.strides().get(rank).copied().unwrap_or(0);
        }
        rank += usize::from(keeps_axes || !axes.contains(&axis));
    }
    same_shape("out", out.shape(), &shape[..rank]).map(|()| strides)
}
