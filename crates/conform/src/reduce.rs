//! Reduction cases.

use anyhow::{Result, bail};
use tilewise_reduce::{Reducible, Reduction, View, ViewMut};

use crate::case::{Case, widen, with_view};

pub(crate) fn run(case: &Case) -> Result<()> {
    let x = case.tensor("x")?;
    let kind: String = case.param("kind")?;
    let axes: Vec<usize> = case.param("axes")?;
    case.judge(with_view!(x, numbers, |x| reduce(x, &kind, &axes)).map(|out| vec![out]))
}

fn reduce<T: Reducible<Sum: Into<f64>> + Into<f64>>(
    x: View<'_, T>,
    kind: &str,
    axes: &[usize],
) -> Result<Vec<f64>> {
    let kept: Vec<usize> = (0..)
        .zip(x.shape())
        .filter(|(axis, _)| !axes.contains(axis))
        .map(|(_, &extent)| extent)
        .collect();
    macro_rules! by {
        ($method:ident) => {{
            let mut out = vec![Default::default(); kept.iter().product()];
            Reduction::over(axes).$method(x, ViewMut::new(&mut out, &kept)?)?;
            out
        }};
    }
    Ok(match kind {
        "sum" => widen(by!(sum)),
        "sum_squares" => widen(by!(sum_squares)),
        "mean" => widen(by!(mean)),
        "min" => widen(by!(min)),
        "max" => widen(by!(max)),
        "logsumexp" => widen(by!(log_sum_exp)),
        "argmin" => by!(argmin).into_iter().map(|index: usize| index as f64).collect(),
        "argmax" => by!(argmax).into_iter().map(|index: usize| index as f64).collect(),
        other => bail!("unknown kind {other}"),
    })
}
