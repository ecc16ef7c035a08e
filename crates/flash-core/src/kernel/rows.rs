//! A strip's rows: reading their queries and writing their results.

use std::ops::Range;

use tilewise_dtypes::internal::Layout;
use tilewise_simd::{Simd, dispatch};
use tilewise_strided::{MatMut, MatRef, Placement, RawMut, copy};
use tilewise_tile::rotation::{in_panel, rotate, rotate_rows, unrotate};
use tilewise_tile::{PANEL, PacksInPlace, RowSlot, panel_range};

use super::rotation;
use super::segment::SegmentLayout;
use super::source::{InPlace, KvSource};
use super::state::State;
use crate::job::{Job, with_product};
use crate::prefixes::Member;
use crate::schedule::{BLOCKING, MAX_STRIP_ROWS, SegmentPlan, StripPlan};
use crate::tree::Tree;
use crate::{OnlineSoftmax, Row, Strip};

pub(super) struct StripRows<'a> {
    pub(super) job: &'a Job<'a>,
    pub(super) strip: &'a StripPlan,
    /// That of the first row. If others differ, they share its pages wherever they are multiplied together.
    pub(super) segment: &'a SegmentPlan,
    rows: &'a [Row],
}

impl std::ops::Deref for StripRows<'_> {
    type Target = [Row];

    #[inline]
    fn deref(&self) -> &[Row] {
        self.rows
    }
}

impl StripRows<'_> {
    /// Lends `task` the rows of a strip.
    pub(super) fn with(job: &Job<'_>, strip: &StripPlan, mut task: impl FnMut(&StripRows<'_>)) {
        with_list(strip.rows.len(), Row::default(), &mut |rows| {
            let (schedule, mut slots) = (job.schedule, rows.iter_mut());
            let mut push = |segment: usize, rows: Range<usize>| {
                Strip::new(schedule, strip)
                    .rows_of(segment, rows)
                    .zip(&mut slots)
                    .for_each(|(row, slot)| *slot = row);
            };
            if strip.members.is_empty() {
                push(strip.segment, strip.rows.clone());
            }
            for &Member { segment, .. } in &schedule.members[strip.members.clone()] {
                push(segment, 0..schedule.segments[segment].queries.len() * schedule.heads.group());
            }
            task(&StripRows { job, strip, segment: &schedule.segments[strip.segment], rows });
        });
    }

    /// The index of [`segment`](Self::segment).
    #[inline]
    pub(super) fn sequence(&self) -> usize {
        self.rows[0].segment
    }

    /// The first key block in which the rows do not all read the same keys, because they are
    /// different branches of a tree or different sequences.
    pub(super) fn forking_block(&self) -> Option<usize> {
        let later = self.job.schedule.members[self.strip.members.clone()].iter().skip(1);
        later.map(|member| member.shared_blocks).min().or(self.segment.forking_block)
    }

    /// The runs of rows that read the same keys in a key block from the [fork](Self::forking_block) on.
    pub(super) fn branches(&self, key_block: usize) -> impl Iterator<Item = Self> {
        let schedule = self.job.schedule;
        let members = &schedule.members[self.strip.members.clone()];
        let is_with_previous = move |row: &Row| {
            members
                .iter()
                .any(|member| member.segment == row.segment && member.shared_blocks > key_block)
        };
        let reads_alike = move |a: &Row, b: &Row| match members.is_empty() {
            true => a.query == b.query,
            false => a.segment == b.segment || is_with_previous(b),
        };
        self.rows.chunk_by(reads_alike).map(|rows| Self {
            rows,
            segment: &schedule.segments[rows[0].segment],
            ..*self
        })
    }

    #[inline]
    pub(super) fn tree(&self) -> Tree<'_> {
        Tree::new(&self.job.schedule.nodes[self.segment.nodes.clone()], self.segment.keys.len())
    }

    /// Where the query's own key is stored. Outside a tree, that is its position.
    #[inline]
    pub(super) fn own_key(&self, row: &Row) -> i128 {
        self.job.schedule.segments[row.segment].first_position + row.query as i128
    }

    /// The first key from `key` on that is in any row's range, or `usize::MAX`.
    pub(super) fn first_key_from(&self, key: usize) -> usize {
        let rests = self.iter().map(|row| row.keys.start.max(key)..row.keys.end);
        rests.filter(|rest| !rest.is_empty()).map(|rest| rest.start).min().unwrap_or(usize::MAX)
    }

    /// Where a row's entries start in a mask or a bias with these strides.
    #[inline]
    pub(super) fn mask_offset(&self, row: &Row, strides: &[usize]) -> usize {
        row.segment * strides[0] + row.head * strides[1] + row.query * strides[2]
    }

    /// Calls `each` with the rows that are evenly spaced in a tensor, and where their `dim` values lie.
    fn for_each_matrix(
        &self,
        tensor: &Layout,
        dim: usize,
        mut each: impl FnMut(Range<usize>, Placement),
    ) {
        let grouped = self.job.schedule.rows_per_query() > 1;
        let mut first = 0;
        for spaced in
            self.chunk_by(|a, b| a.segment == b.segment && (!grouped || a.query == b.query))
        {
            let segment = spaced[0].segment;
            let layout = SegmentLayout::of_vectors(
                tensor,
                segment,
                self.job.schedule.segments[segment].queries.start,
            );
            let stride = if grouped { layout.head_stride } else { layout.token_stride };
            let placement = Placement {
                offset: layout.offset(spaced[0].query, spaced[0].head),
                shape: [spaced.len(), dim],
                strides: [stride, layout.dim_stride],
            };
            each(first..first + spaced.len(), placement);
            first += spaced.len();
        }
    }

    /// Fills `slots` with the scaled queries, in the basis of the source's keys, packed for the product.
    pub(super) fn load_queries(&self, source: &KvSource<'_>, slots: &mut [RowSlot]) {
        let panels = RowSlot::floats(slots).as_flattened_mut();
        let queries = self.job.queries;
        let dim = self.job.schedule.heads.dim;
        let scale = self.job.scoring.scale_for(dim);
        self.for_each_matrix(&queries.layout, dim, |rows, placement| {
            let matrix = queries.matrix(placement);
            for index in 0..dim.div_ceil(PANEL) {
                let dims = panel_range(index, dim);
                let panel =
                    &mut panels[(index * self.len() + rows.start) * PANEL..][..rows.len() * PANEL];
                copy(
                    matrix.part(0..rows.len(), dims.clone()),
                    MatMut::rows(panel, [rows.len(), dims.len()], PANEL),
                );
            }
        });
        with_list(self.len(), scale, &mut |scales| {
            dispatch!(|s| scale_rows(s, panels, dim, scales))
        });
        if self.job.context.is_rotated() {
            rotation::each_row(panels, [self.len(), dim], rotate);
        }
        if let KvSource::InPlace(InPlace::Cached(cached)) = source {
            let rotated = cached.pages.rotated_key_elements();
            let panels = panels.as_chunks_mut().0.chunks_exact_mut(self.len());
            for (index, rows) in panels.take(rotated.end.div_ceil(PANEL)).enumerate() {
                rotate_rows(rows, in_panel(&rotated, index));
            }
        }
        let slots = &mut slots[..dim.div_ceil(PANEL) * self.len()];
        let multiple = with_product!(self.job.product, |product| product.depth_multiple());
        if multiple > 1 && !dim.is_multiple_of(multiple) {
            let padding = dim % PANEL..(dim % PANEL).next_multiple_of(multiple);
            for row in &mut RowSlot::floats(slots)[dim / PANEL * self.len()..] {
                row[padding.clone()].fill(0.0);
            }
        }
        self.pack(slots);
    }

    /// Packs queries or weights in the form that the product takes, which may round them.
    #[inline(always)]
    pub(super) fn pack(&self, rows: &mut [RowSlot]) {
        with_product!(self.job.product, |product| product.pack_in_place(rows));
    }

    /// Adds the sinks, normalises, and writes the result. For a shard it writes the state as it is.
    ///
    /// # Safety
    ///
    /// Nothing else touches the strip's rows of the output meanwhile.
    pub(super) unsafe fn finish(&self, state: &mut [f32]) {
        let State { max, sum, values } = State::new(state, self.len());
        let out = &self.job.out;
        let dim = self.job.schedule.heads.value_dim;
        let write = |to: &RawMut<'_>, row: &Row, value: f32| {
            let padded = out.values.shape().len() == 4;
            let first_token = self.job.schedule.segments[row.segment].queries.start;
            let layout = SegmentLayout::new(to.layout(), padded, row.segment, first_token);
            // SAFETY: nothing else touches these rows, by this method's safety condition, and
            // `ViewMut` checked that the output does not overlap itself.
            let cell = unsafe { to.line(layout.offset(row.query, row.head), 1) };
            cell[0] = value;
        };
        if let Some([maxima, sums]) = &out.softmax {
            for (index, row) in self.iter().enumerate() {
                write(maxima, row, max[index]);
                write(sums, row, sum[index]);
            }
        } else {
            for (index, row) in self.iter().enumerate() {
                let mut softmax = OnlineSoftmax { max: max[index], sum: sum[index] };
                sum[index] = softmax.close(self.job.scoring.sinks.map(|sinks| sinks[row.head]));
                if let Some(log_sum_exp) = &out.log_sum_exp {
                    write(log_sum_exp, row, softmax.log_sum_exp());
                }
            }
            if self.job.context.is_rotated() {
                rotation::each_row(values, [self.len(), dim], unrotate);
            }
            dispatch!(|s| scale_rows(s, values, dim, sum));
        }

        self.for_each_matrix(out.values.layout(), dim, |rows, placement| {
            // SAFETY: nothing else touches these rows, by this method's safety condition, and
            // `ViewMut` checked that the output does not overlap itself.
            let mut matrix = unsafe { out.values.matrix(placement) };
            for index in 0..dim.div_ceil(PANEL) {
                let dims = panel_range(index, dim);
                let panel = &values[(index * self.len() + rows.start) * PANEL..];
                copy(
                    MatRef::rows(panel, [rows.len(), dims.len()], PANEL),
                    matrix.part(0..rows.len(), dims),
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

/// Calls `task` with one copy of `value` for each row of a strip, on the stack. A short strip gets
/// a short array, since initialising one for the tallest strip would be a noticeable part of a
/// decode task.
pub(super) fn with_list<T: Clone>(rows: usize, value: T, task: &mut dyn FnMut(&mut [T])) {
    if rows <= 2 * BLOCKING.tile_rows {
        task(&mut std::array::repeat::<_, { 2 * BLOCKING.tile_rows }>(value)[..rows]);
    } else {
        task(&mut std::array::repeat::<_, MAX_STRIP_ROWS>(value)[..rows]);
    }
}
