//! Rotary scaling, for a longer context than a model was trained on.

use std::f64::consts::TAU;

use tilewise_dtypes::internal::same_len;
use tilewise_dtypes::{Result, ensure};

use super::Rotary;

/// The options of [`Rotary::yarn`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Yarn {
    factor: f64,
    trained_positions: usize,
    fast: f64,
    slow: f64,
    is_truncated: bool,
}

impl Yarn {
    /// For a context `factor` times the `trained_positions`.
    pub const fn new(factor: f64, trained_positions: usize) -> Self {
        Self { factor, trained_positions, fast: 32.0, slow: 1.0, is_truncated: true }
    }

    /// YaRN's `beta_fast` and `beta_slow`. A pair that makes more than `fast` full rotations over
    /// the trained positions keeps its frequency, and one that makes fewer than `slow` has it
    /// divided by the factor. The defaults are 32 and 1.
    pub const fn betas(self, fast: f64, slow: f64) -> Self {
        Self { fast, slow, ..self }
    }

    /// Leaves those two bounds fractional, where by default they are rounded outwards to whole
    /// pairs. This is `truncate: false` in a model's config, as gpt-oss has.
    pub const fn untruncated(self) -> Self {
        Self { is_truncated: false, ..self }
    }
}

impl Rotary {
    /// As [`new`](Self::new), with every frequency divided by `factor`.
    ///
    /// # Errors
    ///
    /// As [`new`](Self::new), or if `factor` is not positive and finite.
    pub fn linear(dims: usize, base: f64, factor: f64) -> Result<Self> {
        check_positive("factor", factor)?;
        Self::new(dims, base)?.scaled(|_| 1.0 / factor)
    }

    /// YaRN: slow pairs are scaled as by [`linear`](Self::linear), fast ones not at all, and those
    /// between by a blend. The magnitude is `1 + ln(factor) / 10`, and at least 1.
    ///
    /// # Errors
    ///
    /// As [`new`](Self::new), if `base` is at most 1, or an option is not positive and finite.
    pub fn yarn(dims: usize, base: f64, options: Yarn) -> Result<Self> {
        let Yarn { factor, fast, slow, .. } = options;
        let trained = options.trained_positions as f64;
        let plain = Self::new(dims, base)?;
        ensure!(base > 1.0, Parameter, "base is {base}, but YaRN needs more than 1");
        check_positive("factor", factor)?;
        check_positive("trained_positions", trained)?;
        check_positive("the fast beta", fast)?;
        check_positive("the slow beta", slow)?;
        ensure!(slow <= fast, Parameter, "the slow beta is {slow}, but the fast one is {fast}");

        let pair_that_turns = |turns: f64| dims as f64 / 2.0 * (trained / (turns * TAU)).log(base);
        let [mut first, mut last] = [fast, slow].map(pair_that_turns);
        if options.is_truncated {
            first = first.floor();
            last = last.ceil();
        }
        // The upper limit is in dimensions, not pairs, as in the authors' code.
        let first = first.max(0.0);
        let last = last.min(dims as f64 - 1.0);
        let width = if first == last { 0.001 } else { last - first };
        let scaled = plain.scaled(|pair| {
            let share = ((pair as f64 - first) / width).clamp(0.0, 1.0);
            share / factor + (1.0 - share)
        });
        scaled?.with_magnitude(1.0 + factor.max(1.0).ln() / 10.0)
    }

    /// LongRoPE: each pair's frequency has a divisor of its own. For a context `factor` times the
    /// `trained_positions`, the magnitude is `sqrt(1 + ln(factor) / ln(trained_positions))`, and at
    /// least 1.
    ///
    /// A model has divisors for short contexts and for long ones. Choose once for each sequence,
    /// by the length that it may reach, as its cached keys stay rotated as they were.
    ///
    /// # Errors
    ///
    /// As [`new`](Self::new), unless there is a positive and finite divisor for each pair, or if
    /// `factor` is not positive and finite or `trained_positions` is below 2.
    pub fn long_rope(
        dims: usize,
        base: f64,
        divisors: &[f64],
        factor: f64,
        trained_positions: usize,
    ) -> Result<Self> {
        same_len("divisors", divisors.len(), dims / 2)?;
        divisors.iter().try_for_each(|&divisor| check_positive("a divisor", divisor))?;
        check_positive("factor", factor)?;
        ensure!(
            trained_positions > 1,
            Parameter,
            "trained_positions is {trained_positions}, but it must be at least 2"
        );
        let magnitude = (1.0 + factor.max(1.0).log(trained_positions as f64)).sqrt();
        Self::new(dims, base)?.scaled(|pair| 1.0 / divisors[pair])?.with_magnitude(magnitude)
    }

    fn scaled(mut self, factor_of_pair: impl Fn(usize) -> f64) -> Result<Self> {
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            *frequency *= factor_of_pair(pair);
        }
        Self::from_frequencies(self.frequencies)
    }
}

fn check_positive(argument: &str, value: f64) -> Result<()> {
    ensure!(
        value > 0.0 && value.is_finite(),
        Parameter,
        "{argument} is {value}, but it must be positive and finite"
    );
    Ok(())
}
