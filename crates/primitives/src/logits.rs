//! Ranking logits.

use std::cell::Cell;
use std::cmp::Reverse;

use tilewise_dtypes::internal::{reserve, same_len, same_shape};
use tilewise_dtypes::{AnyFloat, Float, Result, View, ViewMut, ensure};
use tilewise_simd::dispatch;
use tilewise_strided::{MatRef, Ordered, Placement, Raw, RawMut};

use crate::copy::matrix_shape;
use crate::rows::{read_row, widened};
use crate::work::pieces;

thread_local!(static BEST: Cell<Vec<Candidate>> = Cell::default());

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
    let len = logits.shape()[1];
    ensure!(ids.len() <= len, Shape, "ids has {} elements, but logits has only {len}", ids.len());
    tilewise_tasks::with_spare(&BEST, |best| {
        select(logits, ids.len(), best)?;
        ids.iter_mut().zip(best).for_each(|(id, candidate)| *id = candidate.id);
        Ok(())
    })
}

/// [`top_k`] for each row of `x`, as the router of a mixture of experts needs. `ids` and `values`
/// are `[rows, k]`, and get the indices and the values of each row's `k` greatest.
///
/// # Errors
///
/// Unless the shapes fit, and `k` is at most the length of a row.
pub fn top_k_rows<T: AnyFloat>(
    x: View<'_, T>,
    ids: &mut [u32],
    values: ViewMut<'_, f32>,
) -> Result<()> {
    top_k_rows_raw(&Raw::new(x), ids, RawMut::new(values))
}

fn top_k_rows_raw(x: &Raw<'_>, ids: &mut [u32], mut values: RawMut<'_>) -> Result<()> {
    let [rows, len] = matrix_shape("x", x.shape())?;
    let [_, k] = matrix_shape("values", values.shape())?;
    same_shape("values", values.shape(), &[rows, k])?;
    same_len("ids", ids.len(), rows * k)?;
    ensure!(k <= len, Shape, "values has {k} columns, but x has only {len}");
    tilewise_tasks::with_spare(&BEST, |best| {
        for (row, ids) in ids.chunks_exact_mut(k.max(1)).enumerate() {
            // Only the first row can fail, as the others need no more memory.
            select(read_row(x, row), k, best)?;
            let placement = Placement::row_of(values.layout(), row);
            let mut values = values.own_matrix(placement);
            for (column, (id, candidate)) in ids.iter_mut().zip(&*best).enumerate() {
                *id = candidate.id;
                let mut cell = values.part(0..1, column..column + 1);
                cell.as_row(0).expect("one element is a row")[0] = candidate.value();
            }
        }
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
    #[inline]
    pub(crate) fn new(id: u32, value: f32) -> Self {
        Self { rank: Reverse(f32::tied(value.key())), id }
    }

    #[inline]
    pub(crate) fn value(&self) -> f32 {
        f32::from_key(self.rank.0)
    }
}

/// Leaves in `best`, sorted, the `count` greatest values.
pub(crate) fn select(values: MatRef<'_>, count: usize, best: &mut Vec<Candidate>) -> Result<()> {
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
    let mut floor = i64::MIN;
    let mut scratch = [0.0; GROUP];
    for group in pieces(0..len, GROUP) {
        let values = widened(values.part(0..1, group.clone()), &mut scratch);
        // `floor` is the rank of the worst candidate so far. It rises quickly, and then one vector
        // maximum rules out nearly every group.
        if i64::from(highest_rank(values)) < floor {
            continue;
        }
        let ranked = group.zip(values).map(|(id, x)| Candidate::new(id as u32, *x));
        best.extend(ranked.filter(|candidate| i64::from(candidate.rank.0) >= floor));
        if best.len() > 2 * count {
            floor = i64::from(best.select_nth_unstable(count).1.rank.0) + 1;
            best.truncate(count);
        }
    }
    if best.len() > count {
        best.select_nth_unstable(count);
        best.truncate(count);
    }
    best.sort_unstable();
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
