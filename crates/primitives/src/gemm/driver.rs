//! The loops round the micro-kernel, for every kind of product. `docs/architecture.md` draws them.
//!
//! On every path, an element of C is accumulated in blocks at fixed multiples of depth, and the
//! blocks are added in order. So a row's result is bit-identical whatever the other rows and the
//! threads are, and whether or not B is packed.

use std::ops::Range;

use tilewise_dtypes::Result;
use tilewise_simd::prefetch_bytes;
use tilewise_strided::{Placement, Scratch};
use tilewise_tile::{Extent, Operands, PANEL, Panel, Prefetch, Product, Staging};

use super::epilogue::{Corner, Epilogue};
use super::matrix::PanelOfB;
use super::packed_a::{PackedStrip, SourceOfA};
use super::plan::{Task, TaskPlan, work};
use super::prefetch::{RowPrefetcher, prefetch_for};
use super::problem::Problem;
use crate::work::{pieces, with_workspace};

pub(super) fn run<'a, P: Product<B<'a>: PanelOfB<'a>>>(
    product: P,
    a: SourceOfA<'_, P::PackedA>,
    problem: Problem<'a>,
    epilogue: &dyn Epilogue<P::Accumulator>,
) -> Result<()> {
    if problem.is_empty() {
        return Ok(());
    }
    let problem = &problem;
    let size = a.size(problem.k.div_ceil(P::BLOCKING.depth));
    with_workspace(tilewise_tasks::workers(work(problem), P::BLOCKING.grain), |memory, workers| {
        let plan = &TaskPlan::new(problem, &P::BLOCKING, size, workers);
        let shared_len =
            if plan.shares_a && !size.is_packed_already { size.rows * size.blocks } else { 0 };
        let (own_len, open_rows) =
            (PackedStrip::<P>::own_len(problem, plan), plan.open_panels * plan.rows);
        let per_worker = size_of::<Staging>()
            + Scratch::bytes_for::<P::PackedA>(own_len)
            + Scratch::bytes_for::<[P::Accumulator; PANEL]>(open_rows);
        let total = per_worker
            .saturating_mul(workers)
            .saturating_add(Scratch::bytes_for::<P::PackedA>(shared_len));
        let mut memory = Scratch(memory.at_least(total)?);

        let shared = memory.take(shared_len);
        let a = match a {
            SourceOfA::Unpacked(a) if plan.shares_a => {
                a.pack_all(product, size.rows, shared);
                SourceOfA::Packed(shared, size.rows)
            }
            as_given => as_given,
        };
        tilewise_tasks::run_drawn(workers, plan.tasks, memory.0, &|memory, drawn| {
            let Some(task) = &plan.task(problem, drawn.index) else { return };
            let _host_state = product.start_task();
            let mut memory = Scratch(memory);
            let staging = &mut memory.take(1)[0];
            let a = PackedStrip::new(product, problem, a, task, memory.take(own_len));
            let has_same_rows =
                |index| plan.task(problem, index).is_some_and(|last| last.rows == task.rows);
            let is_packed = a.is_kept && own_len > 0 && drawn.previous.is_some_and(has_same_rows);
            let mut worker = TaskRunner { product, problem, task, epilogue, staging, a };
            // SAFETY: this function owns C, the plan's tasks cover disjoint parts of it, and
            // `run_drawn` runs each index once.
            unsafe { worker.run(is_packed || own_len == 0, memory.take(open_rows)) };
        });
        Ok(())
    })
}

/// The accumulators of one panel.
type Accumulators<P> = [[<P as Product>::Accumulator; PANEL]];

struct TaskRunner<'w, 'a, P: Product> {
    product: P,
    problem: &'w Problem<'a>,
    task: &'w Task,
    epilogue: &'w dyn Epilogue<P::Accumulator>,
    staging: &'w mut Staging,
    a: PackedStrip<'w, P>,
}

impl<'a, P: Product<B<'a>: PanelOfB<'a>>> TaskRunner<'_, 'a, P> {
    /// # Safety
    ///
    /// Nothing else touches the task's part of C meanwhile.
    unsafe fn run(&mut self, mut is_packed: bool, accumulators: &mut Accumulators<P>) {
        let (task, k, slab_depth) = (self.task, self.problem.k, self.a.slab_depth);
        let height = task.rows.len();
        let slab_from = |start: usize| start..k.min(start + slab_depth);
        // While one slab is multiplied, the next is prefetched and then packed, a few rows at a
        // time. Gathered rows cannot be prefetched that way, so they are all packed at the start if
        // they fit.
        let unpacked = if is_packed || k <= slab_depth { None } else { self.a.unpacked() };
        if !is_packed {
            is_packed = self.a.is_kept && unpacked.is_none();
            self.a.pack(0..height, if is_packed { 0..k } else { slab_from(0) });
        }

        for slab in (0..k.max(1)).step_by(slab_depth).map(slab_from) {
            let blocks = slab.len().div_ceil(P::BLOCKING.depth);
            let next_slab = slab_from(slab.end);
            let next_rows = unpacked.map(|a| a.part(0..height, next_slab.clone()));
            let rows_to_pack = if is_packed { 0 } else { height };
            let next_rows =
                &mut RowPrefetcher::new(next_rows, rows_to_pack, blocks * task.panels.len());
            for (index, panel) in task.panels.clone().enumerate() {
                let c =
                    &mut accumulators[if k <= slab_depth { 0 } else { index * height }..][..height];
                if slab.end < k {
                    self.add_slab(&slab, panel, c, next_rows);
                } else {
                    // SAFETY: nothing else touches the task's part of C, by this function's safety
                    // condition.
                    unsafe { self.finish_panel(&slab, panel, c) };
                }
            }
        }
    }

    /// Adds the last slab to the accumulators of a panel, and writes its part of C.
    ///
    /// # Safety
    ///
    /// Nothing else touches the task's part of C meanwhile.
    #[inline(always)]
    unsafe fn finish_panel(
        &mut self,
        slab: &Range<usize>,
        panel: usize,
        acc: &mut Accumulators<P>,
    ) {
        let Task { matrix, first_row, ref rows, ref columns, .. } = *self.task;
        let of_b = columns.start.max(panel * PANEL)..columns.end.min((panel + 1) * PANEL);
        let at = Corner {
            matrix,
            row: rows.start - first_row,
            column: of_b.start - columns.start,
            row_among_all: rows.start,
            column_of_b: of_b.start,
        };
        let placement = Placement::matrix_of(self.problem.c.layout(), matrix)
            .part(at.row..at.row + rows.len(), at.column..at.column + of_b.len());
        // SAFETY: this lies in the task's part of C, and `ViewMut` checked that C does not overlap itself.
        let c = unsafe { self.problem.c.matrix(placement) };
        self.epilogue.prefetch(of_b.start);
        if rows.len() == 1 {
            // Drawing the next task is an atomic operation, which waits for the stores to C.
            prefetch_bytes(c.as_ref().as_ptr(), size_of_val(acc) + 1);
        }
        if slab.is_empty() {
            acc.fill([Default::default(); PANEL]);
        }
        let blocks = slab.len().div_ceil(P::BLOCKING.depth);
        let prefetched = if rows.len() > P::BLOCKING.streaming_rows() { rows.len() } else { 0 };
        let rows_of_c = &mut RowPrefetcher::new(Some(c.as_ref()), prefetched, blocks);
        self.add_slab(slab, panel, acc, rows_of_c);
        // An expert's columns may start within a panel.
        if !of_b.start.is_multiple_of(PANEL) {
            acc.as_flattened_mut().copy_within(of_b.start % PANEL.., 0);
        }
        self.epilogue.finish(acc, c, at, self.staging);
    }

    /// Adds one slab's products to the accumulators of one panel. Meanwhile it prefetches
    /// `upcoming`, which is the next slab of A or, during the last slab, the panel of C.
    #[inline(always)]
    fn add_slab(
        &mut self,
        slab: &Range<usize>,
        panel: usize,
        c: &mut Accumulators<P>,
        upcoming: &mut RowPrefetcher<'_>,
    ) {
        let (product, problem, k) = (self.product, self.problem, self.problem.k);
        let b = P::B::of(&problem.b, self.task.matrix, panel);
        if self.a.is_one_row() && slab.len() == k {
            let (a, staging, prefetch) =
                (self.a.block(0), &mut *self.staging, &mut Prefetch::none());
            if product.multiply_row(Operands { a, b, c, staging, prefetch }) {
                return;
            }
        }
        for depth in pieces(slab.clone(), P::BLOCKING.depth) {
            let (a, b, done) =
                (self.a.block(depth.start), b.block(depth.clone()), [depth.end, panel]);
            let (rows, arriving) = upcoming.next();
            let prefetch = &mut prefetch_for::<P>(problem, self.task, slab, done, &b, arriving);
            let whole = Extent::whole(c.len(), b.shape(), depth.start > 0);
            product.multiply(&[whole], Operands { a, b, c, staging: self.staging, prefetch });
            if slab.end < k && !rows.is_empty() {
                self.a.pack(rows, slab.end..k.min(slab.end + self.a.slab_depth));
            }
        }
    }
}
