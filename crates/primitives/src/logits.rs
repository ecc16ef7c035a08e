//! Adjusting and ranking logits.

use std::cell::Cell;
use std::cmp::Reverse;

use tilewise_dtypes::internal::reserve;
use tilewise_dtypes::{Float, Result, ensure};
use tilewise_simd::dispatch;
use tilewise_strided::{Buffer, MatMut, MatRef, Ordered, Placement, RawMut, copy};

use crate::copy::check_ids;
use crate::rows::widened;
use crate::work::pieces;

/// Divides each positive logit in `previous` by `penalty`, and multiplies each negative one by it.
/// A token that occurs several times is penalised once.
///
/// # Errors
///
/// If an id is out of range, or the penalty is not positive and finite.
pub fn penalize_repeats<T: Float>(logits: &mut [T], previous: &[u32], penalty: f32) -> Result<()> {
    penalize_raw(RawMut::slice(logits), previous, penalty)
}

fn penalize_raw(mut logits: RawMut<'_>, previous: &[u32], penalty: f32) -> Result<()> {
    thread_local!(static BEFORE: Cell<Buffer> = Cell::default());
    ensure!(
        penalty > 0.0 && penalty.is_finite(),
        Parameter,
        "penalty is {penalty}, but it must be positive and finite"
    );
    check_ids("previous", previous, logits.layout().count())?;
    tilewise_tasks::with_spare(&BEFORE, |before| {
        // Reading them all first is what makes a repeated id harmless.
        let before: &mut [f32] = before.at_least(previous.len())?;
        for (value, &id) in before.chunks_exact_mut(1).zip(previous) {
            copy(logits.own_matrix(Placement::line(id as usize, 1)).as_ref(), MatMut::row(value));
        }
        for (&value, &id) in before.iter().zip(previous) {
            let penalised = if value < 0.0 { value * penalty } else { value / penalty };
            copy(MatRef::row(&[penalised]), logits.own_matrix(Placement::line(id as usize, 1)));
        }
        Ok(())
    })
}

/// Fills `ids` with the indices of the greatest logits, in descending order.
///
/// NaN ranks highest, and of equal logits the lower index comes first, as for [`argmax`](crate::argmax).
///
/// # Errors
///
/// If `ids` is longer than `logits`.
pub fn top_k<T: Float>(logits: &[T], ids: &mut [u32]) -> Result<()> {
    top_k_raw(MatRef::row(logits), ids)
}

fn top_k_raw(logits: MatRef<'_>, ids: &mut [u32]) -> Result<()> {
    thread_local!(static BEST: Cell<Vec<Candidate>> = Cell::default());
    let len = logits.shape()[1];
    ensure!(ids.len() <= len, Shape, "ids has {} elements, but logits has only {len}", ids.len());
    tilewise_tasks::with_spare(&BEST, |best| {
        select(logits, ids.len(), f32::NEG_INFINITY, best)?;
        ids.iter_mut().zip(best).for_each(|(id, candidate)| *id = candidate.id);
        Ok(())
    })
}

/// A token. Better ones sort first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Candidate {
    rank: Reverse<i32>,
    pub(crate) id: u32,
}

impl Candidate {
    pub(crate) fn value(&self) -> f32 {
        f32::from_key(self.rank.0)
    }
}

/// Leaves in `best`, sorted, the `count` greatest values that are at least `floor`.
pub(crate) fn select(
    values: MatRef<'_>,
    count: usize,
    floor: f32,
    best: &mut Vec<Candidate>,
) -> Result<()> {
    const GROUP: usize = 128;
    let len = values.shape()[1];
    ensure!(
        u32::try_from(len).is_ok(),
        Overflow,
        "logits has {len} elements, but ids end at {}",
        u32::MAX
    );
    let count = count.min(len);
    best.clear();
    reserve(best, 2 * count + GROUP)?;
    let mut floor = i64::from(f32::tied(floor.key()));
    let mut scratch = [0.0; GROUP];
    for group in pieces(0..len, GROUP) {
        let values = widened(values.part(0..1, group.clone()), &mut scratch);
        // Once the floor has risen, nearly every group is passed over in a few instructions.
        if i64::from(highest_rank(values)) < floor {
            continue;
        }
        let ranked = group
            .zip(values)
            .map(|(id, x)| Candidate { rank: Reverse(f32::tied(x.key())), id: id as u32 });
        best.extend(ranked.filter(|candidate| i64::from(candidate.rank.0) >= floor));
        if best.len() > 2 * count {
            floor = i64::from(best.select_nth_unstable(count).1.rank.0) + 1;
            best.truncate(count);
        }
    }
    best.sort_unstable();
    best.truncate(count);
    Ok(())
}

fn highest_rank(values: &[f32]) -> i32 {
    dispatch!(|_s| {
        let mut highest = i32::MIN;
        for x in values {
            highest = highest.max(x.key());
        }
        f32::tied(highest)
    })
}
