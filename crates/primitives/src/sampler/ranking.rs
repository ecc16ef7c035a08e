//! Finding where the likeliest tokens reach a mass, without sorting them.
//!
//! One pass adds up the mass in each narrow range of probability. Only the tokens of the range in
//! which the mass is reached are then looked at, and those are partitioned, not sorted.

use tilewise_simd::dispatch;

use crate::logits::Candidate;

/// The bits of a probability below these do not choose its bucket: there are eight to an octave.
const SHIFT: u32 = 20;
const BUCKETS: usize = (1.0_f32.to_bits() >> SHIFT) as usize + 1;
const FRACTION_BITS: u32 = f32::MANTISSA_DIGITS - 1;
/// The tokens that are passed over together, if none is in a bucket.
const GROUP: usize = 32;

/// Each bucket's mass, as a sum of significands. They share an exponent, so the sum is exact.
pub(super) struct Ranking([u64; BUCKETS]);

impl Ranking {
    /// `probabilities` lie in `0..=1`.
    pub(super) fn new(probabilities: &[f32]) -> Self {
        let one = 1 << FRACTION_BITS;
        let mut sums = [0; BUCKETS];
        for &probability in probabilities {
            sums[bucket_of(probability)] += u64::from(probability.to_bits() & (one - 1) | one);
        }
        Self(sums)
    }

    /// Taking tokens from the likeliest down, the first whose running total `is_enough`, or else
    /// the least likely. `members` has room for all the tokens.
    ///
    /// The least likely `probabilities` may have been cleared since. If the total leads among
    /// those, there may be no answer.
    pub(super) fn first_reaching(
        &self,
        probabilities: &[f32],
        is_enough: impl Fn(f64) -> bool,
        members: &mut Vec<Candidate>,
    ) -> Option<Candidate> {
        let mut chosen = 0;
        let mut before = 0.0;
        let mut total = 0.0;
        for (bucket, mass) in self.masses() {
            chosen = bucket;
            before = total;
            total += mass;
            if is_enough(total) {
                break;
            }
        }
        collect_bucket(probabilities, chosen, members);

        let mut left = &mut members[..];
        while left.len() > 1 {
            let middle = left.len() / 2;
            left.select_nth_unstable(middle);
            let (likelier, rest) = left.split_at_mut(middle);
            let through = before + likelier.iter().map(|c| f64::from(c.value())).sum::<f64>();
            if is_enough(through) {
                left = likelier;
            } else {
                left = rest;
                before = through;
            }
        }
        left.first().copied()
    }

    /// The buckets that hold normal numbers, from the likeliest down.
    fn masses(&self) -> impl Iterator<Item = (usize, f64)> {
        let buckets = (bucket_of(f32::MIN_POSITIVE)..BUCKETS).rev();
        buckets.filter(|&bucket| self.0[bucket] > 0).map(|bucket| {
            let octave = f32::from_bits((bucket as u32) << SHIFT >> FRACTION_BITS << FRACTION_BITS);
            (bucket, self.0[bucket] as f64 * f64::from(octave) * f64::from(f32::EPSILON))
        })
    }
}

#[inline(always)]
fn bucket_of(probability: f32) -> usize {
    (probability.to_bits() >> SHIFT) as usize
}

fn collect_bucket(probabilities: &[f32], bucket: usize, members: &mut Vec<Candidate>) {
    members.clear();
    let (groups, rest) = probabilities.as_chunks::<GROUP>();
    let mut look_through = |first: usize, group: &[f32]| {
        let found = (first..).zip(group).filter(|&(_, &p)| bucket_of(p) == bucket);
        members.extend(found.map(|(id, &p)| Candidate::new(id as u32, p)));
    };
    dispatch!(|_s| {
        for (index, group) in groups.iter().enumerate() {
            let mut is_hit = false;
            for probability in group {
                is_hit |= probability.to_bits() >> SHIFT == bucket as u32;
            }
            if is_hit {
                look_through(index * GROUP, group);
            }
        }
    });
    look_through(groups.len() * GROUP, rest);
}
