//! Adjusting logits.

use std::cell::Cell;

use tilewise_dtypes::internal::reserve;
use tilewise_dtypes::{Float, Result, ensure};
use tilewise_simd::math::tanh;
use tilewise_simd::{Simd, dispatch, each_vector};
use tilewise_strided::{MatMut, MatRef, Placement, RawMut, copy};

use crate::copy::check_ids;
use crate::map::for_each_piece;

/// Divides each positive logit in `previous` by `penalty`, and multiplies each negative one by it.
/// A token that occurs several times is penalised once.
///
/// # Errors
///
/// If an id is out of range, or the penalty is not positive and finite.
pub fn penalize_repeats<T: Float>(logits: &mut [T], previous: &[u32], penalty: f32) -> Result<()> {
    ensure!(
        penalty > 0.0 && penalty.is_finite(),
        Parameter,
        "penalty is {penalty}, but it must be positive and finite"
    );
    let penalised = |logit: f32, _| if logit < 0.0 { logit * penalty } else { logit / penalty };
    penalize(RawMut::slice(logits), previous, &penalised)
}

/// Takes `frequency * count + presence` off the logit of each token that occurs `count` times in
/// `previous`, as in OpenAI's API. Negative penalties favour repeats.
///
/// # Errors
///
/// If an id is out of range, or a penalty is not finite.
pub fn penalize_counts<T: Float>(
    logits: &mut [T],
    previous: &[u32],
    frequency: f32,
    presence: f32,
) -> Result<()> {
    for (name, penalty) in [("frequency", frequency), ("presence", presence)] {
        ensure!(
            penalty.is_finite(),
            Parameter,
            "the {name} penalty is {penalty}, but it must be finite"
        );
    }
    let penalised = |logit: f32, count: usize| logit - (frequency * count as f32 + presence);
    penalize(RawMut::slice(logits), previous, &penalised)
}

/// Replaces the logit of each token in `previous`, given how often it occurs.
fn penalize(
    mut logits: RawMut<'_>,
    previous: &[u32],
    penalised: &dyn Fn(f32, usize) -> f32,
) -> Result<()> {
    thread_local!(static SORTED: Cell<Vec<u32>> = Cell::default());
    check_ids("previous", previous, logits.layout().count())?;
    tilewise_tasks::with_spare(&SORTED, |sorted| {
        reserve(sorted, previous.len())?;
        previous.clone_into(sorted);
        sorted.sort_unstable();
        for run in sorted.chunk_by(u32::eq) {
            update(&mut logits, run[0], |logit| penalised(logit, run.len()));
        }
        Ok(())
    })
}

/// Adds each bias to the logit of its token. A bias of -inf forbids the token.
///
/// # Errors
///
/// If an id is out of range, or a bias is NaN or +inf.
pub fn bias_logits<T: Float>(logits: &mut [T], biases: &[(u32, f32)]) -> Result<()> {
    bias_raw(RawMut::slice(logits), biases)
}

fn bias_raw(mut logits: RawMut<'_>, biases: &[(u32, f32)]) -> Result<()> {
    let len = logits.layout().count();
    for (i, &(id, bias)) in biases.iter().enumerate() {
        ensure!((id as usize) < len, Index, "biases[{i}] is for token {id}, but there are {len}");
        ensure!(
            bias < f32::INFINITY,
            Parameter,
            "biases[{i}] is {bias}, but it must be finite or -inf"
        );
    }
    biases.iter().for_each(|&(id, bias)| update(&mut logits, id, |logit| logit + bias));
    Ok(())
}

fn update(logits: &mut RawMut<'_>, id: u32, change: impl FnOnce(f32) -> f32) {
    let stored = logits.own_matrix(Placement::line(id as usize, 1));
    let mut logit = [0.0];
    copy(stored.as_ref(), MatMut::row(&mut logit));
    copy(MatRef::row(&[change(logit[0])]), stored);
}

/// Replaces each logit by `cap * tanh(logit / cap)`, as Gemma 2 does.
///
/// # Errors
///
/// Unless `cap` is positive and finite.
pub fn soft_cap<T: Float>(logits: &mut [T], cap: f32) -> Result<()> {
    soft_cap_raw(RawMut::slice(logits), cap)
}

fn soft_cap_raw(logits: RawMut<'_>, cap: f32) -> Result<()> {
    ensure!(
        cap.is_normal() && cap > 0.0,
        Parameter,
        "cap is {cap}, but it must be positive and finite"
    );
    for_each_piece(None, logits, &|mut data| dispatch!(|s| cap_lanes(s, data.output(), cap)));
    Ok(())
}

#[inline(always)]
fn cap_lanes<S: Simd>(s: S, logits: &mut [f32], cap: f32) {
    each_vector!(S, logits.len(), |lanes| {
        let capped = tanh(s, s.load(&logits[lanes()]) * s.splat(1.0 / cap)) * s.splat(cap);
        s.store(&mut logits[lanes()], capped);
    });
}
