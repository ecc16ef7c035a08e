//! The loops round the register tile. `docs/architecture.md` draws them.
//!
//! Each element's sum is cut at fixed multiples of depth and added up in order, on every path, so
//! a row's bits do not depend on the other rows, on the threads, or on whether B is packed.

use std::cell::Cell;

use tilewise_dtypes::Result;
use tilewise_dtypes::internal::cast_mut;
use tilewise_strided::{Buffer, Placement};
use tilewise_tile::{Arithmetic, PANEL, STAGING, panel_range};

use super::ahead::{Aside, lookahead};
use super::blocking::{Blocking, Task};
use super::epilogue::Epilogue;
use super::product::Product;
use super::slabs::{PackedA, Packer, Slab, pack_for_all};
use crate::work::{pieces, with_drawn};

pub(super) fn run<T: Arithmetic>(
    product: Product<'_>,
    packer: Option<Packer<'_, T::A>>,
    epilogue: &dyn Epilogue<T::Sum>,
) -> Result<()> {
    if product.is_empty() {
        return Ok(());
    }
    let blocking = Blocking::new(&product, T::DEPTH);
    if !blocking.packs_a_for_all() {
        return run_tasks::<T>(&product, &blocking, Source::Packer(packer), epilogue);
    }
    thread_local!(static PACKED: Cell<Buffer> = Cell::default());
    tilewise_tasks::with_spare(&PACKED, |buffer| {
        let strip_len = blocking.rows * product.k.max(1).next_multiple_of(T::DEPTH);
        let packed = buffer.at_least(product.batches * blocking.strips * strip_len)?;
        pack_for_all::<T>(&blocking, &product, packer, packed, strip_len);
        run_tasks::<T>(&product, &blocking, Source::Packed(packed, strip_len), epilogue)
    })
}

/// Where a task gets its rows of A.
enum Source<'a, A> {
    Packer(Option<Packer<'a, A>>),
    /// Every strip, and the room that one takes.
    Packed(&'a [A], usize),
}

fn run_tasks<T: Arithmetic>(
    product: &Product<'_>,
    blocking: &Blocking,
    source: Source<'_, T::A>,
    epilogue: &dyn Epilogue<T::Sum>,
) -> Result<()> {
    let a_words = PackedA::<T>::words(blocking);
    let scratch_len = 2 * STAGING + a_words + blocking.panels * blocking.rows * PANEL;
    with_drawn(blocking.workers, blocking.tasks, scratch_len, &|scratch, drawn| {
        let (staging, scratch) = scratch.split_at_mut(2 * STAGING);
        let (a, sums) = scratch.split_at_mut(a_words);
        let task = blocking.task(product, drawn.index);
        let (a, is_packed) = match source {
            Source::Packer(packer) => {
                let a = PackedA::<T>::new(blocking, product, &task, packer, cast_mut(a));
                let same_strip = |index| blocking.strip_of(index) == blocking.strip_of(drawn.index);
                let is_packed = a.holds_all && drawn.previous.is_some_and(same_strip);
                (a, is_packed)
            }
            Source::Packed(strips, len) => {
                let strip = &strips[blocking.strip_of(drawn.index) * len..];
                (PackedA::shared(blocking, &task, strip), true)
            }
        };
        let mut worker = Worker { product, epilogue, staging, a };
        // SAFETY: `run` owns C, tasks partition it, and each index is drawn once.
        unsafe { worker.run(&task, is_packed, cast_mut(sums)) };
    })
}

struct Worker<'a, T: Arithmetic> {
    product: &'a Product<'a>,
    epilogue: &'a dyn Epilogue<T::Sum>,
    staging: &'a mut [f32],
    a: PackedA<'a, T>,
}

impl<T: Arithmetic> Worker<'_, T> {
    /// # Safety
    ///
    /// Nothing else touches the task's part of C meanwhile.
    unsafe fn run(&mut self, task: &Task, is_packed: bool, sums: &mut [T::Sum]) {
        let product = self.product;
        let Product { n, k, .. } = *product;
        let unpacked = (!is_packed).then(|| product.strip_of_a(task.batch, &task.rows));
        if let Some(a) = unpacked {
            self.a.pack(0, self.a.slab_of(a, 0), 0);
        }
        if k == 0 {
            sums.fill(T::Sum::default());
        }

        for slab in self.a.slabs(k) {
            let blocks = slab.depth.len().div_ceil(T::DEPTH);
            let panels = task.panels.clone().zip(sums.chunks_exact_mut(task.rows.len() * PANEL));
            if slab.depth.end < k {
                let next_slab = unpacked.map(|a| self.a.slab_of(a, slab.depth.end));
                let aside = &mut Aside::new(next_slab, blocks * task.panels.len());
                for (panel, sums) in panels {
                    self.add_slab(task, &slab, panel, sums, aside);
                }
                continue;
            }
            for (panel, sums) in panels {
                let placement = Placement::matrix_of(product.c.layout(), task.batch)
                    .part(task.rows.clone(), panel_range(panel, n));
                // SAFETY: this lies in the task's part of C, which does not overlap itself.
                let c = unsafe { product.c.matrix(placement) };
                self.epilogue.prefetch(panel * PANEL);
                self.add_slab(task, &slab, panel, sums, &mut Aside::new(Some(c.as_ref()), blocks));
                let corner = [task.rows.start, panel * PANEL];
                self.epilogue.finish(sums, c, task.batch, corner, self.staging);
            }
        }
    }

    /// Adds one slab's products to the sums of one panel. `aside` is the next slab, which is packed
    /// as it arrives, or after the last slab the panel of C.
    #[inline(always)]
    fn add_slab(
        &mut self,
        task: &Task,
        slab: &Slab,
        panel: usize,
        sums: &mut [T::Sum],
        aside: &mut Aside<'_>,
    ) {
        let b = self.product.b.panel(task.batch, panel);
        if task.rows.len() == 1
            && slab.depth.len() == self.product.k
            && T::multiply_row(self.a.block(slab, 0), b, sums, self.staging)
        {
            return;
        }
        for depth in pieces(slab.depth.clone(), T::DEPTH) {
            let block = b.part(depth.clone(), 0..b.shape()[1]);
            let arriving = aside.next_rows();
            let ahead =
                &mut lookahead::<T>(self.product, task, slab, [depth.end, panel], block, arriving);
            let a = self.a.block(slab, depth.start);
            T::multiply(a, block, sums, depth.start > 0, self.staging, ahead);
            if let Some((first, rows)) = arriving
                && slab.depth.end < self.product.k
            {
                self.a.pack(slab.index + 1, rows, first);
            }
        }
    }
}
