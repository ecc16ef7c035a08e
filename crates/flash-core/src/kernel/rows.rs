//! A strip's rows: reading their queries and writing their results.

use std::ops::Range;

use tilewise_dtypes::internal::{Block, BlockMut, copy, panel_range};
use tilewise_simd::tile::PANEL;
use tilewise_simd::{Simd, dispatch};

use super::{State, with_list};
use crate::job::{Job, Place};
use crate::plan::{SegmentPlan, StripPlan};
use crate::{OnlineSoftmax, Row, Strip};

pub(super) struct Rows<'a> {
    pub(super) job: &'a Job<'a>,
    pub(super) strip: &'a StripPlan,
    pub(super) segment: &'a SegmentPlan,
    rows: &'a [Row],
}

impl std::ops::Deref for Rows<'_> {
    type Target = [Row];

    #[inline]
    fn deref(&self) -> &[Row] {
        self.rows
    }
}

impl Rows<'_> {
    /// Lends `task` the rows of a strip.
    pub(super) fn with(job: &Job<'_>, strip: &StripPlan, mut task: impl FnMut(&Rows<'_>)) {
        with_list(strip.rows.len(), Row::default(), &mut |rows| {
            rows.iter_mut()
                .zip(Strip::new(job.schedule, strip).rows())
                .for_each(|(slot, row)| *slot = row);
            task(&Rows { job, strip, segment: &job.schedule.segments[strip.segment], rows });
        });
    }

    /// Where a row's entries start in a mask or a bias with these strides.
    #[inline]
    pub(super) fn mask_offset(&self, row: &Row, strides: &[usize]) -> usize {
        self.strip.segment * strides[0] + row.head * strides[1] + row.query * strides[2]
    }

    /// Calls `each` with the runs of rows that are evenly spaced in a tensor: the rows, the offset
    /// of the first, and their stride.
    fn for_each_run(&self, place: Place, mut each: impl FnMut(Range<usize>, usize, usize)) {
        let grouped = self.job.schedule.heads.group() > 1;
        let stride = if grouped { place.head_stride } else { place.token_stride };
        let mut first = 0;
        for run in self.chunk_by(|a, b| !grouped || a.query == b.query) {
            each(first..first + run.len(), place.offset(run[0].query, run[0].head), stride);
            first += run.len();
        }
    }

    /// Fills `panels` with the scaled queries.
    pub(super) fn load_queries(&self, panels: &mut [f32]) {
        let (queries, dim) = (self.job.queries, self.job.schedule.heads.dim);
        let scale = self.job.scoring.scale.unwrap_or((1.0 / (dim as f64).sqrt()) as f32);
        let place =
            Place::of_vectors(&queries.layout, self.strip.segment, self.segment.queries.start);
        self.for_each_run(place, |rows, offset, stride| {
            let run = queries.block(offset, [rows.len(), dim], [stride, place.dim_stride]);
            for index in 0..dim.div_ceil(PANEL) {
                let dims = panel_range(index, dim);
                let panel =
                    &mut panels[(index * self.len() + rows.start) * PANEL..][..rows.len() * PANEL];
                copy(
                    run.part(0..rows.len(), dims.clone()),
                    BlockMut::rows(panel, [rows.len(), dims.len()], PANEL),
                );
            }
        });
        with_list(self.len(), scale, &mut |scales| {
            dispatch!(|s| scale_rows(s, panels, dim, scales))
        });
    }

    /// Adds the sinks, normalises, and writes the result.
    pub(super) fn finish(&self, state: &mut [f32]) {
        let State { max, sum, values } = State::new(state, self.len());
        let (out, dim) = (self.job.out, self.job.schedule.heads.value_dim);
        let padded = out.values.shape().len() == 4;
        for (index, row) in self.iter().enumerate() {
            let mut softmax = OnlineSoftmax { max: max[index], sum: sum[index] };
            let factor = self
                .job
                .scoring
                .sinks
                .map_or(1.0, |sinks| softmax.merge(OnlineSoftmax::of_score(sinks[row.head])).0);
            sum[index] = factor * softmax.normaliser();
            if let Some(log_sum_exp) = &out.log_sum_exp {
                let place = Place::new(
                    log_sum_exp.layout(),
                    padded,
                    self.strip.segment,
                    self.segment.queries.start,
                );
                // SAFETY: a row is in one strip, which finishes once, and the view does not overlap itself.
                let cell = unsafe { log_sum_exp.run(place.offset(row.query, row.head), 1) };
                cell[0] = softmax.log_sum_exp();
            }
        }
        dispatch!(|s| scale_rows(s, values, dim, sum));

        let place =
            Place::of_vectors(out.values.layout(), self.strip.segment, self.segment.queries.start);
        self.for_each_run(place, |rows, offset, stride| {
            // SAFETY: a row is in one strip, which finishes once, and the view does not overlap itself.
            let mut run =
                unsafe { out.values.block(offset, [rows.len(), dim], [stride, place.dim_stride]) };
            for index in 0..dim.div_ceil(PANEL) {
                let dims = panel_range(index, dim);
                let panel = &values[(index * self.len() + rows.start) * PANEL..];
                copy(
                    Block::rows(panel, [rows.len(), dims.len()], PANEL),
                    run.part(0..rows.len(), dims),
                );
            }
        });
    }
}

/// Multiplies each row by its factor. Adding zero makes -0 positive: its sign could otherwise
/// depend on whether hidden keys were multiplied by zero or skipped.
#[inline(always)]
fn scale_rows<S: Simd>(s: S, panels: &mut [f32], dim: usize, factors: &[f32]) {
    for (index, panel) in
        panels.chunks_exact_mut(factors.len() * PANEL).take(dim.div_ceil(PANEL)).enumerate()
    {
        let columns = panel_range(index, dim).len();
        for (row, &factor) in panel.chunks_exact_mut(PANEL).zip(factors) {
            for lane in (0..PANEL).step_by(S::LANES) {
                if lane < columns {
                    let scaled = s.load(&row[lane..]) * s.splat(factor) + s.splat(0.0);
                    s.store(&mut row[lane..], scaled);
                }
            }
        }
    }
}
