//! Presenting the rows of any float view to a kernel as contiguous `f32`.

use std::marker::PhantomData;
use std::ops::Range;

use tilewise_dtypes::internal::{Layout, same_shape};
use tilewise_dtypes::{Result, ensure};
use tilewise_simd::{LINE, MAX_LANES};
pub(crate) use tilewise_strided::widened;
use tilewise_strided::{MatMut, MatRef, Placement, Raw, RawMut, copy};

use crate::work::Batches;

/// A kernel's input and output, which may be the same memory.
pub(crate) struct InOut<'a> {
    input: *const f32,
    output: *mut f32,
    len: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

impl<'a> InOut<'a> {
    /// With no `input`, the kernel works in place.
    #[inline]
    pub(crate) fn new(input: Option<&'a [f32]>, output: &'a mut [f32]) -> Self {
        let len = output.len();
        let output = output.as_mut_ptr();
        Self {
            input: input.map_or(output.cast_const(), |input| input[..len].as_ptr()),
            output,
            len,
            borrow: PhantomData,
        }
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(crate) fn reborrow(&mut self) -> InOut<'_> {
        InOut { ..*self }
    }

    /// Splits at the first cache-line boundary of the output. A store that straddles two lines
    /// costs double.
    #[inline(always)]
    pub(crate) fn split_at_line(self) -> [Self; 2] {
        let head = self.output.align_offset(LINE).min(self.len);
        let mut rest = Self { ..self };
        rest.skip(head);
        [Self { len: head, ..self }, rest]
    }

    /// Leaves out the first `count` elements, or all if there are fewer.
    #[inline(always)]
    pub(crate) fn skip(&mut self, count: usize) {
        let count = count.min(self.len);
        self.input = self.input.wrapping_add(count);
        self.output = self.output.wrapping_add(count);
        self.len -= count;
    }

    /// Leaves out everything from `len` on.
    #[inline(always)]
    pub(crate) fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// The output, once it holds the input.
    #[inline]
    pub(crate) fn into_copy(self) -> &'a mut [f32] {
        // SAFETY: `new` checked both lengths. The two are the same memory, or do not overlap.
        unsafe {
            if self.input != self.output {
                self.output.copy_from_nonoverlapping(self.input, self.len);
            }
            std::slice::from_raw_parts_mut(self.output, self.len)
        }
    }

    #[inline(always)]
    pub(crate) fn input(&self) -> &[f32] {
        // SAFETY: `new` checked the length, and this borrow of `self` excludes `output`.
        unsafe { std::slice::from_raw_parts(self.input, self.len) }
    }

    #[inline(always)]
    pub(crate) fn output(&mut self) -> &mut [f32] {
        // SAFETY: `new` took the length from this slice, and this borrow of `self` excludes `input`.
        unsafe { std::slice::from_raw_parts_mut(self.output, self.len) }
    }
}

/// The rows of a view, along its last axis.
#[derive(Clone, Copy)]
pub(crate) struct RowShape {
    pub(crate) count: usize,
    pub(crate) len: usize,
}

impl RowShape {
    pub(crate) fn new(argument: &str, shape: &[usize]) -> Result<Self> {
        let rank = shape.len();
        ensure!(rank > 0, Shape, "{argument} has 0 axes, but at least 1 is expected");
        Ok(Self { count: shape[..rank - 1].iter().product(), len: shape[rank - 1] })
    }
}

#[inline]
pub(crate) fn read_row<'a>(view: &Raw<'a>, row: usize) -> MatRef<'a> {
    view.matrix(Placement::row_of(&view.layout, row))
}

/// # Safety
///
/// Nothing else may touch this row while the matrix lives.
#[inline]
pub(crate) unsafe fn write_row<'a>(view: &'a RawMut<'_>, row: usize) -> MatMut<'a> {
    // SAFETY: nothing else touches this row, by this function's safety condition.
    unsafe { view.matrix(Placement::row_of(view.layout(), row)) }
}

/// Runs `kernel` on one row in `f32`, going through `scratch` where types or strides need it.
#[inline]
pub(crate) fn through_f32(
    input: Option<MatRef<'_>>,
    mut output: MatMut<'_>,
    scratch: &mut [f32],
    kernel: impl FnOnce(InOut<'_>),
) {
    if let Some(out) = output.as_row::<f32>(0) {
        return kernel(InOut::new(input.map(|input| widened(input, scratch)), out));
    }
    let row = &mut scratch[..output.as_ref().shape()[1]];
    copy(input.unwrap_or(output.as_ref()), MatMut::row(row));
    kernel(InOut::new(None, row));
    copy(MatRef::row(row), output);
}

/// The most side inputs of a kernel.
const SIDES: usize = 3;

/// Takes a row's index, its data, and its side inputs.
type RowKernel<'a> = &'a (dyn Fn(usize, InOut<'_>, [&[f32]; SIDES]) + Sync);

/// A second input that a kernel reads with each row.
#[derive(Clone, Copy)]
pub(crate) enum SideInput<'a> {
    None,
    /// The same values for every row, such as weights.
    Shared(MatRef<'a>),
    /// A view with the shape of the output.
    PerRow(&'a Raw<'a>),
}

/// A side input, as one task reads it.
enum Reader<'a> {
    Fixed(&'a [f32]),
    PerRow(&'a Raw<'a>, &'a mut [f32]),
}

impl<'a> Reader<'a> {
    #[inline]
    fn new(side_input: SideInput<'a>, scratch: &'a mut [f32]) -> Self {
        match side_input {
            SideInput::None => Self::Fixed(&[]),
            SideInput::Shared(values) => Self::Fixed(widened(values, scratch)),
            SideInput::PerRow(view) => Self::PerRow(view, scratch),
        }
    }

    #[inline(always)]
    fn row(&mut self, row: usize) -> &[f32] {
        match self {
            Self::Fixed(values) => values,
            Self::PerRow(view, scratch) => widened(read_row(view, row), scratch),
        }
    }
}

/// The longest prefix of `rows` that is evenly spaced. Computing each row's offset separately would
/// be a noticeable part of the time for short rows.
#[inline]
fn spaced_rows(layout: &Layout, rows: Range<usize>) -> Placement {
    let mut placement = Placement::row_of(layout, rows.start);
    if let Some((extent, stride)) = layout.axes().nth_back(1) {
        placement.shape[0] = rows.len().min(extent - rows.start % extent);
        placement.strides[0] = stride;
    }
    placement
}

/// Runs `kernel` on each row of `out`, reading `x`, or `out` itself if there is none.
pub(crate) fn for_each_row(
    x: Option<&Raw<'_>>,
    out: RawMut<'_>,
    side_inputs: &[SideInput<'_>],
    kernel: RowKernel<'_>,
) -> Result<()> {
    let rows = RowShape::new("out", out.shape())?;
    same_shape("out", out.shape(), x.map_or(out.shape(), Raw::shape))?;
    if out.layout().count() == 0 {
        return Ok(());
    }
    let padded = rows.len.next_multiple_of(MAX_LANES);
    Batches::new(rows.count, rows.len).run_with_scratch(
        padded.saturating_mul(1 + side_inputs.len()),
        &|scratch, mut batch| {
            let (scratch, spare) = scratch.split_at_mut(padded);
            let mut readers = [const { Reader::Fixed(&[]) }; SIDES];
            for ((reader, &side_input), spare) in
                readers.iter_mut().zip(side_inputs).zip(spare.chunks_mut(padded))
            {
                *reader = Reader::new(side_input, spare);
            }
            let [first, second, third] = &mut readers;
            while !batch.is_empty() {
                let inputs = x.map(|x| x.matrix(spaced_rows(&x.layout, batch.clone())));
                // SAFETY: each row is in one batch, and the view does not overlap itself.
                let mut outputs = unsafe { out.matrix(spaced_rows(out.layout(), batch.clone())) };
                for (index, row) in (0..outputs.as_ref().shape()[0]).zip(&mut batch) {
                    let input = inputs.map(|inputs| inputs.part(index..index + 1, 0..rows.len));
                    let output = outputs.part(index..index + 1, 0..rows.len);
                    let side = [first.row(row), second.row(row), third.row(row)];
                    through_f32(input, output, scratch, |data| kernel(row, data, side));
                }
            }
        },
    )
}

/// The most elements of a row that an element-wise kernel takes at once. Three times 4 KiB stay in L1.
const SEGMENT: usize = 1024;

/// Like [`for_each_row`], for a `kernel` that treats each element alone.
/// Long rows are cut into segments, so that even one row can use many threads.
pub(crate) fn for_each_segment(
    x: Option<&Raw<'_>>,
    operand: Option<&Raw<'_>>,
    out: RawMut<'_>,
    kernel: &(dyn Fn(InOut<'_>, &[f32]) + Sync),
) -> Result<()> {
    let rows = RowShape::new("out", out.shape())?;
    if rows.len <= SEGMENT || out.layout().count() == 0 {
        let side_inputs = &[operand.map_or(SideInput::None, SideInput::PerRow)];
        return for_each_row(x, out, side_inputs, &|_, data, [operand, ..]| kernel(data, operand));
    }
    same_shape("out", out.shape(), x.map_or(out.shape(), Raw::shape))?;
    let per_row = rows.len.div_ceil(SEGMENT);
    Batches::new(rows.count * per_row, SEGMENT).run_with_scratch(2 * SEGMENT, &|scratch, batch| {
        let (scratch, spare) = scratch.split_at_mut(SEGMENT);
        for index in batch {
            let (row, first) = (index / per_row, index % per_row * SEGMENT);
            let segment = |layout: &Layout| {
                Placement::row_of(layout, row).part(0..1, first..rows.len.min(first + SEGMENT))
            };
            let [input, operand] =
                [x, operand].map(|view| view.map(|view| view.matrix(segment(&view.layout))));
            let operand = operand.map_or(&[][..], |operand| widened(operand, spare));
            // SAFETY: each segment is in one batch, and the view does not overlap itself.
            let output = unsafe { out.matrix(segment(out.layout())) };
            through_f32(input, output, scratch, |data| kernel(data, operand));
        }
    })
}

/// Adds up the vectors that `term` makes for `0..len`, in blocks, as an `f64`. Lanes past the end
/// are left out.
macro_rules! sum_of {
    ($s:ident, $len:expr, |$lanes:ident| $term:expr) => {
        $crate::rows::sums_of!($s, $len, 1, |$lanes| [$term])[0]
    };
}
pub(crate) use sum_of;

/// [`sum_of`] for `count` terms in one pass. Four sums of each run side by side, to hide the
/// latency of addition.
macro_rules! sums_of {
    ($s:ident, $len:expr, $count:literal, |$lanes:ident| $terms:expr) => {{
        let len = $len;
        let mut totals = [0.0_f64; $count];
        let mut start = 0;
        while start < len {
            let mut sums = [[$s.splat(0.0); 4]; $count];
            for _ in 0..16.min((len - start) / (4 * S::LANES)) {
                // One check for the four vectors lets the compiler drop theirs.
                assert!(len >= 4 * S::LANES && start <= len - 4 * S::LANES);
                for vector in 0..4 {
                    let $lanes = || start + vector * S::LANES..start + (vector + 1) * S::LANES;
                    let terms = $terms;
                    for term in 0..$count {
                        sums[term][vector] = sums[term][vector] + terms[term];
                    }
                }
                start += 4 * S::LANES;
            }
            while start < len && len - start < 4 * S::LANES {
                let $lanes = || start..len.min(start + S::LANES);
                let terms = $terms;
                for term in 0..$count {
                    let kept = $s.select($s.first(len - start), terms[term], $s.splat(0.0));
                    sums[term][0] = sums[term][0] + kept;
                }
                start += S::LANES;
            }
            for term in 0..$count {
                let [a, b, c, d] = sums[term];
                totals[term] += f64::from($s.sum_lanes((a + b) + (c + d)));
            }
        }
        totals
    }};
}
pub(crate) use sums_of;
