//! Weighted minimax polynomials with `f32` coefficients, by Lawson's reweighted least squares.

const NODES: usize = 300;
const ROUNDS: usize = 150;
/// The error is reported on a finer grid than the one that was fitted.
const CHECK_NODES: usize = 20_000;

/// The coefficients, from the constant term up, and the largest weighted error.
pub(super) fn fit(
    interval: (f64, f64),
    degree: usize,
    target: impl Fn(f64) -> f64,
    weight: impl Fn(f64) -> f64,
) -> (Vec<f32>, f64) {
    let xs = nodes(interval, NODES);
    let weights: Vec<f64> = xs.iter().map(|&x| weight(x)).collect();
    let mut powers = vec![weights.clone()];
    for power in 0..degree {
        powers.push(powers[power].iter().zip(&xs).map(|(p, x)| p * x).collect());
    }
    let mut rest: Vec<f64> = xs.iter().zip(&weights).map(|(&x, w)| w * target(x)).collect();

    // Rounding one coefficient at a time lets the later ones make up for it.
    let mut coefficients = Vec::new();
    for power in 0..=degree {
        let rounded = lawson(&powers[power..], &rest)[0] as f32;
        subtract(&mut rest, rounded.into(), &powers[power]);
        coefficients.push(rounded);
    }
    let error_at = |x: f64| {
        let value = coefficients.iter().rfold(0.0, |sum, &c| sum * x + f64::from(c));
        weight(x) * (value - target(x)).abs()
    };
    let error = nodes(interval, CHECK_NODES).into_iter().map(error_at).fold(0.0, f64::max);
    (coefficients, error)
}

/// Chebyshev nodes, which crowd towards the ends as the error's extremes do.
fn nodes((low, high): (f64, f64), count: usize) -> Vec<f64> {
    let angle = |i: usize| std::f64::consts::PI * (i as f64 + 0.5) / count as f64;
    (0..count).map(|i| low + (high - low) * (1.0 - libm::cos(angle(i))) / 2.0).collect()
}

/// The combination of `columns` whose largest distance from `target` is least.
fn lawson(columns: &[Vec<f64>], target: &[f64]) -> Vec<f64> {
    let mut emphasis = vec![1.0; target.len()];
    let mut solution = Vec::new();
    for _ in 0..ROUNDS {
        let weighted = |column: &[f64]| column.iter().zip(&emphasis).map(|(c, e)| c * e).collect();
        solution = least_squares(
            columns.iter().map(|column| weighted(column)).collect(),
            weighted(target),
        );
        let mut residual = target.to_vec();
        for (column, &factor) in columns.iter().zip(&solution) {
            subtract(&mut residual, factor, column);
        }
        let worst = residual.iter().fold(0.0, |worst, r| r.abs().max(worst));
        for (emphasis, r) in emphasis.iter_mut().zip(residual) {
            *emphasis *= (r.abs() / worst).sqrt();
        }
    }
    solution
}

/// Modified Gram-Schmidt: the normal equations would square a poor condition number.
fn least_squares(mut columns: Vec<Vec<f64>>, mut target: Vec<f64>) -> Vec<f64> {
    if columns.is_empty() {
        return Vec::new();
    }
    let first = columns.remove(0);
    let norm = dot(&first, &first);
    let project_out = |vector: &mut Vec<f64>| {
        let share = dot(vector, &first) / norm;
        subtract(vector, share, &first);
        share
    };
    let shares: Vec<f64> = columns.iter_mut().map(project_out).collect();
    let target_share = project_out(&mut target);
    let mut solution = least_squares(columns, target);
    solution.insert(0, target_share - dot(&shares, &solution));
    solution
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn subtract(from: &mut [f64], factor: f64, column: &[f64]) {
    for (value, c) in from.iter_mut().zip(column) {
        *value -= factor * c;
    }
}
