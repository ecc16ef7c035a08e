//! A batch's work, cut up once and run for many layers.

use std::fmt;

use tilewise_dtypes::{AnyFloat, Result, View};
use tilewise_strided::{Buffer, Raw};

use crate::job::Job;
use crate::kernel::ScratchSizes;
use crate::schedule::Schedule;
use crate::{Context, Heads, Output, Scoring, Segment, Strip, plain_rows};

/// How a ragged batch is cut into [`Strip`]s and shared among threads, with the scratch to run it.
///
/// Build it once for a step, inside the pool that will run it, and run it for every layer with the
/// same visibility. The cuts depend on the batch and the pool; the bits of a row's result do not.
/// `Display` lists the strips. The default plan is empty.
#[derive(Debug, Default)]
pub struct Plan {
    schedule: Schedule,
    sizes: ScratchSizes,
    /// The same batch for the kernels for plain rows, if it suits them. The context is not known until it runs.
    for_plain_rows: (Schedule, ScratchSizes),
    /// The same batch again, to be cut anew in each run where its sequences share pages.
    for_shared_pages: (Schedule, ScratchSizes),
    scratch: Buffer,
}

impl Plan {
    /// Plans a batch, which may mix prefill and decode.
    ///
    /// # Errors
    ///
    /// If the KV heads do not divide the query heads, a key range is wrong, or memory runs out.
    pub fn new(heads: Heads, segments: &[Segment<'_>]) -> Result<Self> {
        let mut plan = Self::default();
        plan.rebuild(heads, segments)?;
        Ok(plan)
    }

    /// Plans another batch in the same memory. A decode step, of up to 64 queries a sequence,
    /// allocates nothing if it only has more keys than the last, up to eight million.
    ///
    /// # Errors
    ///
    /// As [`new`](Self::new). The plan is then unchanged, or empty if memory ran out.
    pub fn rebuild(&mut self, heads: Heads, segments: &[Segment<'_>]) -> Result<()> {
        Schedule::check(heads, segments)?;
        self.build(heads, segments).inspect_err(|_| *self = Self::default())
    }

    fn build(&mut self, heads: Heads, segments: &[Segment<'_>]) -> Result<()> {
        self.schedule.rebuild(heads, segments, false)?;
        self.sizes = ScratchSizes::new(&self.schedule, false)?;
        let (schedule, sizes) = &mut self.for_plain_rows;
        schedule.reads_plain_rows = plain_rows::suits_batch(heads, segments);
        if schedule.reads_plain_rows {
            schedule.rebuild(heads, segments, true)?;
            *sizes = ScratchSizes::new(schedule, false)?;
        }
        let (schedule, sizes) = &mut self.for_shared_pages;
        schedule.members.clear();
        if Schedule::may_share(heads, segments) {
            schedule.rebuild(heads, segments, false)?;
            schedule.list_members()?;
            *sizes = ScratchSizes::new(schedule, true)?;
        }
        let all = [&self.sizes, &self.for_plain_rows.1, &self.for_shared_pages.1];
        self.scratch
            .at_least::<u8>(all.iter().fold(0, |most, sizes| sizes.total_bytes.max(most)))
            .map(drop)
    }

    /// Runs one layer, without allocating.
    ///
    /// `queries` is `[tokens, heads, head_dim]` with the segments end to end, or
    /// `[sequences, tokens, heads, head_dim]`, in which case the padding tokens of `out` are left alone.
    ///
    /// # Errors
    ///
    /// If a shape or an option does not fit the plan, a handle is stale, or a query's range reaches
    /// a key that the cache has dropped. Nothing is written then.
    pub fn run<'o, T: AnyFloat>(
        &mut self,
        queries: View<'_, T>,
        context: Context<'_>,
        out: impl Into<Output<'o>>,
        scoring: &Scoring<'_>,
    ) -> Result<()> {
        self.run_raw(&Raw::new(queries), &context, out.into(), scoring)
    }

    fn run_raw(
        &mut self,
        queries: &Raw<'_>,
        context: &Context<'_>,
        out: Output<'_>,
        scoring: &Scoring<'_>,
    ) -> Result<()> {
        let checked = Job::check(&self.schedule, queries, context, &out, scoring)?;
        let shares = self.for_shared_pages.0.join_prefixes(&context.0)?;
        let (schedule, sizes) = match &self.for_plain_rows {
            _ if shares => (&self.for_shared_pages.0, &self.for_shared_pages.1),
            (schedule, sizes)
                if schedule.reads_plain_rows && plain_rows::suits_call(&context.0, scoring) =>
            {
                (schedule, sizes)
            }
            _ => (&self.schedule, &self.sizes),
        };
        let job = Job::new(schedule, queries, context, out, checked);
        crate::kernel::run(job, sizes, self.scratch.as_mut_slice());
        Ok(())
    }

    /// The strips, segment by segment and head by head. When it decodes from tensors or
    /// pages, the plan merges the strips of adjacent KV heads. It also merges those of sequences that share pages.
    pub fn strips(&self) -> impl ExactSizeIterator<Item = Strip<'_>> {
        self.schedule.strips.iter().map(|strip| Strip::new(&self.schedule, strip))
    }

    /// The size of the scratch memory. It grows with threads and head size, but not with queries,
    /// and only with the logarithm of the keys.
    pub fn scratch_bytes(&self) -> usize {
        self.scratch.size()
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.strips().try_for_each(|strip| writeln!(f, "{strip:?}"))
    }
}
