//! The accumulators of one pass: the exact integer dot products of some columns over one group.

use std::hint::black_box;
use std::marker::PhantomData;

use tilewise_simd::{Dots, Ints, Lanewise, MAX_LANES, Simd};

use super::coding::{Codes, Coding, eight_times, quad};
use super::{GROUP, GROUPS, QUADS, RoundedChunk, WordRow};
use crate::PANEL;
use crate::prefetch::Stream;

/// Whether products are first added in `i16` lanes, as `vpmaddubsw` gives them.
pub(super) const fn has_partials<D: Dots>(codes: &Codes) -> bool {
    D::NARROW && !codes.is_wide()
}

pub(super) struct Pass<'a, D: Dots, C, const ROWS: usize, const VECTORS: usize> {
    pub(super) d: D,
    pub(super) a: &'a [RoundedChunk; ROWS],
    pub(super) group: usize,
    /// Its number among the passes that cover a panel.
    index: usize,
    /// The quad from which the others are counted. It is 0 outside [`add_bytes`](Self::add_bytes).
    first_quad: usize,
    /// The sums of `code * value` since the last [`start`](Self::start). If the pass
    /// [has partials](has_partials), each lane is two `i16`. If it multiplies octets, every two rows
    /// are zipped.
    sums: [[Ints<D>; VECTORS]; ROWS],
    coding: PhantomData<C>,
}

impl<'a, D: Dots, C: Coding, const ROWS: usize, const VECTORS: usize>
    Pass<'a, D, C, ROWS, VECTORS>
{
    pub(super) const COLUMNS: usize = VECTORS * <D::Tier>::LANES;
    /// The passes that cover a panel.
    pub(super) const COUNT: usize = PANEL.div_ceil(Self::COLUMNS);
    /// A group's cache lines are divided among the passes, and among the two or more tiles that share
    /// staged codes. A tile of few rows is bound by memory, so it prefetches whole rounds, which
    /// leaves out no line.
    const PREFETCHED_LINES: usize = match C::IS_STAGED {
        true => C::LINES_PER_GROUP.div_ceil(2 * Self::COUNT),
        false => C::LINES_PER_GROUP.div_ceil(Self::COUNT).next_multiple_of(Stream::ROUND),
    };
    pub(super) const HAS_PARTIALS: bool = has_partials::<D>(&C::CODES);
    /// How many quads the sums take before they must be read: a sub-block, unless an `i16` could
    /// overflow sooner.
    pub(super) const QUADS_PER_SUM: usize = {
        let safe = i16::MAX as usize / (2 * 127 * C::CODES.largest as usize);
        let sub_block = C::CODES.sub_block / 4;
        if Self::HAS_PARTIALS && safe < sub_block { 1 << safe.ilog2() } else { sub_block }
    };
    const USES_OCTETS: bool = D::HAS_OCTETS && ROWS.is_multiple_of(2);
    /// The offset that is still to be subtracted from each code, after any bias of the instruction.
    const OFFSET: i32 = C::CODES.offset - if C::CODES.is_wide() { D::BIAS } else { 0 };

    #[inline(always)]
    pub(super) fn new(d: D, a: &'a [RoundedChunk; ROWS], group: usize, index: usize) -> Self {
        let sums = [[d.tier().splat_int(0); VECTORS]; ROWS];
        let mut pass =
            Self { d, a, group: group % GROUPS, index, first_quad: 0, sums, coding: PhantomData };
        pass.start(0);
        pass
    }

    /// Whether the sums must be read once this quad is added.
    pub(super) const fn is_full_after(quad: usize) -> bool {
        (quad + 1).is_multiple_of(Self::QUADS_PER_SUM)
    }

    /// Starts the sums again at this quad. Unless they are partials, they start at the
    /// [`offset_term`](Self::offset_term), so that the inner loop can ignore the offset.
    #[inline(always)]
    pub(super) fn start(&mut self, quad: usize) {
        for row in 0..ROWS {
            let term = if const { Self::HAS_PARTIALS } { 0 } else { self.offset_term(row, quad) };
            self.sums[row] = [self.d.tier().splat_int(term); VECTORS];
            if const { Self::USES_OCTETS } && row % 2 == 1 {
                let [zipped, _] = self.d.zip([self.sums[row - 1][0], self.sums[row][0]]);
                (self.sums[row - 1], self.sums[row]) = ([zipped; VECTORS], [zipped; VECTORS]);
            }
        }
    }

    /// The second term of Σ (code - offset) * value = Σ code * value - offset * Σ value, for the
    /// sub-block that holds this quad.
    #[inline(always)]
    pub(super) fn offset_term(&self, row: usize, quad: usize) -> i32 {
        let RoundedChunk { sums, half_sums, .. } = &self.a[row];
        let sums = if const { C::CODES.sub_block < GROUP } { &half_sums[..] } else { sums };
        -Self::OFFSET * i32::from(sums[self.sub_block(quad)])
    }

    /// Prefetches the cache lines of `stream` that go with this quad.
    #[inline(always)]
    pub(super) fn prefetch(&self, stream: &Stream, quad: usize) {
        let lines = Self::PREFETCHED_LINES;
        let first = self.first_quad * lines / QUADS;
        let lines = first + quad * lines / QUADS..first + (quad + 1) * lines / QUADS;
        // Staged codes are used for so long that L1 would not keep the next ones. And the cores that
        // prefetch into L1 have AVX-512, so the other tiers need no branch.
        if const { C::IS_STAGED || <D::Tier>::LANES < MAX_LANES } {
            stream.prefetch_l2(lines)
        } else {
            stream.prefetch(lines)
        }
    }

    /// Adds the products of a whole group of 8-bit codes, in a loop over its halves.
    ///
    /// If the group were unrolled, each load would have a stride of 2 KiB. Zen 5 then reads memory an
    /// eighth slower than with a stride of 1 KiB.
    #[inline(always)]
    pub(super) fn add_bytes(&mut self, words: &[WordRow], stream: &Stream) {
        for half in 0..=black_box(1) {
            self.first_quad = half % 2 * (QUADS / 2);
            eight_times!([0, 1, 2, 3], |QUAD| {
                self.prefetch(stream, QUAD);
                self.add(&words[self.first_quad..], QUAD);
            });
        }
        self.first_quad = 0;
    }

    /// Adds the products of one quad of the group whose codes are `words`. `index` is a constant.
    #[inline(always)]
    pub(super) fn add(&mut self, words: &[WordRow], index: usize) {
        if const { Self::USES_OCTETS } {
            return if index % 2 == 1 {
                self.add_octet(words, index)
            };
        }
        let d = self.d;
        let s = d.tier();
        let mut codes = [s.splat_int(0); VECTORS];
        for vector in 0..VECTORS {
            codes[vector] = quad::<_, C>(s, words, index, self.column_of(vector));
        }
        for row in 0..ROWS {
            let values = s.splat_int(self.a[row].quads[self.group][self.first_quad + index]);
            for vector in 0..VECTORS {
                let sum = &mut self.sums[row][vector];
                *sum = s.barrier_int(match const { C::CODES.is_wide() } {
                    true => d.add_quads(*sum, codes[vector], values),
                    false => d.add_small_quads(*sum, codes[vector], values),
                });
            }
        }
    }

    /// Adds the products of the quads `last - 1` and `last`, two rows at a time.
    #[inline(always)]
    fn add_octet(&mut self, words: &[WordRow], last: usize) {
        let d = self.d;
        let s = d.tier();
        let octet =
            |row: usize| self.a[row].quads[self.group].as_chunks().0[(self.first_quad + last) / 2];
        let mut values = [s.splat_int(0); ROWS];
        for row in (0..ROWS).step_by(2) {
            values[row] = d.splat_octets([octet(row), octet(row + 1)]);
        }
        for vector in 0..VECTORS {
            let column = self.column_of(vector);
            let quads =
                [quad::<_, C>(s, words, last - 1, column), quad::<_, C>(s, words, last, column)];
            let codes = if const { C::IS_STAGED } { quads } else { d.zip(quads) };
            for row in 0..ROWS {
                let sum = &mut self.sums[row][vector];
                *sum = s.barrier_int(d.add_octets(*sum, codes[row % 2], values[row & !1]));
            }
        }
    }

    /// The sums of one row and one vector of columns.
    #[inline(always)]
    pub(super) fn sum(&self, row: usize, vector: usize) -> Ints<D> {
        if const { Self::USES_OCTETS } {
            self.d.unzip([self.sums[row & !1][vector], self.sums[row | 1][vector]])[row % 2]
        } else {
            self.sums[row][vector]
        }
    }

    /// The index, within the chunk, of the sub-block that holds this quad.
    #[inline(always)]
    pub(super) fn sub_block(&self, quad: usize) -> usize {
        self.group * const { GROUP / C::CODES.sub_block } + 4 * quad / C::CODES.sub_block
    }

    #[inline(always)]
    pub(super) fn column_of(&self, vector: usize) -> usize {
        self.index * Self::COLUMNS + vector * <D::Tier>::LANES
    }
}
