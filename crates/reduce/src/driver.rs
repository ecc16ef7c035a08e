//! Running a plan with an accumulator.

use std::marker::PhantomData;

use tilewise_dtypes::internal::{Layout, parts_mut, reserve};
use tilewise_dtypes::{Element, Result, View, ViewMut, ensure};
use tilewise_strided::Raw;

use crate::Reduction;
use crate::accumulators::{Accumulator, Operation};
use crate::loops::tile_totals;
use crate::plan::{GRAIN, LoopPlan, MIN_TASKS};

pub(crate) fn reduce<A: Accumulator>(
    how: &Reduction<'_>,
    x: View<'_, A::Input>,
    out: ViewMut<'_, A::Output>,
) -> Result<()> {
    let (out, layout) = parts_mut(out);
    let out = Shared::new(out);
    let operation = &const { Operation::of::<A>() };
    run(operation, how, &Raw::new(x), [&layout; 2], &|[spaced, _], totals, finish| {
        // Contiguous outputs are written as one slice, so that the loop vectorises.
        let line_len = if spaced.stride == 1 { totals.len().max(1) } else { 1 };
        for (index, totals) in totals.chunks(line_len).enumerate() {
            // SAFETY: `run` finishes each output once, and a `ViewMut` does not overlap itself.
            let cells = unsafe { out.line(spaced.offset(index), totals.len()) };
            for (cell, &total) in cells.iter_mut().zip(totals) {
                *cell = finish.apply::<A>(total, *cell);
            }
        }
    })
}

pub(crate) fn reduce_to_pair<A, T>(
    how: &Reduction<'_>,
    x: View<'_, T>,
    first: ViewMut<'_, T>,
    second: ViewMut<'_, T>,
) -> Result<()>
where
    A: Accumulator<Input = T, Output = (T, T)>,
    T: Element,
{
    let (first, first_layout) = parts_mut(first);
    let (second, second_layout) = parts_mut(second);
    let first = Shared::new(first);
    let second = Shared::new(second);
    let (operation, layouts) = (&const { Operation::of::<A>() }, [&first_layout, &second_layout]);
    run(operation, how, &Raw::new(x), layouts, &|sides, totals, finish| {
        for (index, &total) in totals.iter().enumerate() {
            let offsets = sides.map(|side| side.offset(index));
            // SAFETY: `run` finishes each output once, and a `ViewMut` does not overlap itself.
            let (first, second) =
                unsafe { (&mut first.line(offsets[0], 1)[0], &mut second.line(offsets[1], 1)[0]) };
            (*first, *second) = finish.apply::<A>(total, (*first, *second));
        }
    })
}

/// Where some evenly spaced outputs lie.
#[derive(Clone, Copy)]
struct Outputs {
    first: usize,
    stride: usize,
}

impl Outputs {
    #[inline]
    fn offset(self, index: usize) -> usize {
        self.first + index * self.stride
    }
}

/// How a total of `count` elements replaces or continues an output.
#[derive(Clone, Copy)]
struct Finish {
    count: usize,
    accumulate: bool,
}

impl Finish {
    #[inline]
    fn apply<A: Accumulator>(self, total: A::Total, old: A::Output) -> A::Output {
        let earlier = A::RESUME.filter(|_| self.accumulate).map(|resume| resume(old));
        A::finish(earlier.map_or(total, |earlier| A::merge(earlier, total)), self.count)
    }
}

/// Writes some evenly spaced outputs from their totals.
type Write<'a, T> = &'a (dyn Fn([Outputs; 2], &[T], Finish) + Sync);

fn run<T: Copy + Send + Sync>(
    operation: &Operation<T>,
    how: &Reduction<'_>,
    x: &Raw<'_>,
    outputs: [&Layout; 2],
    write: Write<'_, T>,
) -> Result<()> {
    ensure!(
        !how.accumulate || operation.can_resume,
        Parameter,
        "a mean, argmin or argmax cannot accumulate"
    );
    let (data, layout) = (x.bytes, &x.layout);
    let mut plan = LoopPlan::new(how.axes, layout, outputs, operation.is_indexed, size_of::<T>())?;
    if operation.is_exact {
        plan.lengthen_chunks();
    }
    let count = plan.reduced.count();
    let accumulate = how.accumulate;
    let across = plan.kept.inner().strides;
    ensure!(
        count > 0 || !operation.is_indexed,
        Shape,
        "x has shape {:?}, so there is nothing to choose from along {:?}",
        x.shape(),
        how.axes
    );

    let workers = tilewise_tasks::workers(layout.count(), GRAIN);
    let finish = |tile: usize, first: usize, totals: &[T]| {
        let (offsets, _) = plan.tile(tile);
        let spaced = |side: usize| Outputs {
            first: offsets[side] + first * across[side],
            stride: across[side],
        };
        write([spaced(1), spaced(2)], totals, Finish { count, accumulate });
    };
    if plan.parts == 1 {
        tilewise_tasks::run(workers, plan.tiles, &|tile| {
            tile_totals(operation, &plan, data, tile, plan.part(0), &|first, totals| {
                finish(tile, first, totals)
            })
        });
        return Ok(());
    }

    let width = plan.width.min(plan.kept.inner().extent);
    let tasks = plan.tiles * plan.parts;
    let mut few = [operation.identity; MIN_TASKS];
    let mut many = Vec::new();
    if width > 1 {
        reserve(&mut many, tasks * width)?;
        many.resize(tasks * width, operation.identity);
    }
    let partials = if width > 1 { &mut many[..] } else { &mut few[..tasks] };
    let shared = Shared::new(partials);
    tilewise_tasks::run(workers, tasks, &|task| {
        let (tile, chunks) = (task / plan.parts, plan.part(task % plan.parts));
        tile_totals(operation, &plan, data, tile, chunks, &|first, totals| {
            // SAFETY: each task has `width` totals of its own, and a tile has no more outputs.
            unsafe { shared.line(task * width + first, totals.len()) }.copy_from_slice(totals);
        });
    });
    for (tile, parts) in partials.chunks_exact_mut(plan.parts * width).enumerate() {
        let (totals, later) = parts.split_at_mut(width);
        for part in later.chunks_exact(width) {
            (operation.merge)(totals, part);
        }
        finish(tile, 0, &totals[..plan.tile(tile).1]);
    }
    Ok(())
}

/// A slice of which tasks write disjoint parts.
struct Shared<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: all access is `unsafe`, and its callers keep their parts disjoint.
unsafe impl<T: Send> Sync for Shared<'_, T> {}

impl<'a, T: Copy> Shared<'a, T> {
    fn new(values: &'a mut [T]) -> Self {
        Self { start: values.as_mut_ptr(), len: values.len(), borrow: PhantomData }
    }

    /// # Safety
    ///
    /// Nothing else may touch these elements while the slice lives.
    #[inline]
    #[expect(clippy::mut_from_ref, reason = "tasks take disjoint parts")]
    unsafe fn line(&self, offset: usize, len: usize) -> &mut [T] {
        assert!(offset <= self.len && len <= self.len - offset);
        // SAFETY: the assertion checks the bounds, and nothing else touches these elements, by this
        // method's safety condition.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(offset), len) }
    }
}
