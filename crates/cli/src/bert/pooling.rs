//! From the states of a text's tokens to one vector.

use anyhow::{Result, ensure};
use serde::Deserialize;
use tilewise_primitives::{Gemm, Op, Operand, View, ViewMut, combine_in_place};
use tilewise_reduce::Reduction;

use crate::files::Config;

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Mode {
    Cls,
    Max,
    Mean,
    #[serde(rename = "mean_sqrt_len_tokens")]
    SumOverRoot,
    WeightedMean,
    LastToken,
}

/// How older files name the modes, in the order in which their results are joined.
const FLAGS: [(&str, Mode); 6] = [
    ("pooling_mode_cls_token", Mode::Cls),
    ("pooling_mode_max_tokens", Mode::Max),
    ("pooling_mode_mean_tokens", Mode::Mean),
    ("pooling_mode_mean_sqrt_len_tokens", Mode::SumOverRoot),
    ("pooling_mode_weightedmean_tokens", Mode::WeightedMean),
    ("pooling_mode_lasttoken", Mode::LastToken),
];

pub(super) struct Pooling {
    modes: Vec<Mode>,
    pub(super) includes_prompt: bool,
}

impl Default for Pooling {
    fn default() -> Self {
        Self { modes: vec![Mode::Mean], includes_prompt: true }
    }
}

impl Pooling {
    pub(super) fn read(config: &Config) -> Result<Self> {
        let mut modes = Vec::new();
        match config.section("pooling_mode") {
            Some(named) if named.whole::<String>().is_ok() => modes.push(named.whole()?),
            Some(listed) => modes = listed.whole()?,
            None => {
                for (flag, mode) in FLAGS {
                    modes.extend((config.get(flag)? == Some(true)).then_some(mode));
                }
            }
        }
        if modes.is_empty() {
            modes.push(Mode::Mean);
        }
        Ok(Self { modes, includes_prompt: config.get("include_prompt")?.unwrap_or(true) })
    }

    /// Pools `[tokens, hidden]` states, leaving out the first `skipped`.
    pub(super) fn run(&self, states: View<'_, f32>, skipped: usize) -> Result<Vec<f32>> {
        let end = states.shape()[0];
        let hidden = states.shape()[1];
        ensure!(skipped < end, "include_prompt is false, and no token follows the prompt");
        let states = states.narrowed(0, skipped..end)?;
        let count = end - skipped;
        let tokens = Reduction::over(&[0]);
        let mut pooled = vec![0.0; self.modes.len() * hidden];
        for (mode, out) in self.modes.iter().zip(pooled.chunks_exact_mut(hidden)) {
            match mode {
                Mode::Cls => tokens.max(states.narrowed(0, 0..1)?, out.into())?,
                Mode::LastToken => tokens.max(states.narrowed(0, count - 1..count)?, out.into())?,
                Mode::Max => tokens.max(states, out.into())?,
                Mode::Mean => tokens.mean(states, out.into())?,
                Mode::SumOverRoot => {
                    tokens.mean(states, (&mut *out).into())?;
                    combine_in_place(Op::Mul, out, Operand::Scalar((count as f32).sqrt()))?;
                }
                Mode::WeightedMean => {
                    let places = Vec::from_iter((skipped + 1..=end).map(|place| place as f32));
                    let gemm = Gemm::new().alpha(1.0 / places.iter().sum::<f32>());
                    let out = ViewMut::new(out, &[1, hidden])?;
                    gemm.run(View::new(&places, &[1, count])?, states, out)?;
                }
            }
        }
        Ok(pooled)
    }
}
