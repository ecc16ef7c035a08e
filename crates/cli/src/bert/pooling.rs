//! What sentence-transformers does before and after the encoder.

use anyhow::{Result, bail};
use serde::Deserialize;
use tilewise_primitives::{Op, Operand, View, combine_in_place};
use tilewise_reduce::{Reduction, sum_squares};

use crate::files::{Config, ModelFiles};

#[derive(Clone, Copy)]
enum Pooling {
    First,
    Max,
    Mean,
}

pub(crate) struct Pipeline {
    pub(crate) max_tokens: Option<usize>,
    pub(crate) lower_case: bool,
    pooling: Pooling,
    normalize: bool,
}

#[derive(Deserialize)]
struct Module {
    path: String,
    r#type: String,
}

impl Pipeline {
    /// A plain BERT, with no `modules.json`, is pooled by its mean and not normalised.
    pub(crate) fn read(files: &ModelFiles) -> Result<Self> {
        let mut pipeline =
            Self { max_tokens: None, lower_case: false, pooling: Pooling::Mean, normalize: false };
        if let Some(config) = files.optional_config("sentence_bert_config.json")? {
            pipeline.max_tokens = config.get("max_seq_length")?;
            pipeline.lower_case = config.get("do_lower_case")?.unwrap_or(false);
        }
        let modules: Vec<Module> = files
            .optional_config("modules.json")?
            .map(|list| list.whole())
            .transpose()?
            .unwrap_or_default();
        for Module { path, r#type } in modules {
            match r#type.rsplit('.').next() {
                Some("Transformer") => {}
                Some("Pooling") => {
                    pipeline.pooling =
                        Pooling::read(&files.config(&format!("{path}/config.json"))?)?
                }
                Some("Normalize") => pipeline.normalize = true,
                _ => bail!("modules.json lists {type}, which is not implemented"),
            }
        }
        Ok(pipeline)
    }

    /// One text's embedding, from its `[tokens, hidden]` states.
    pub(crate) fn pool(&self, states: View<'_, f32>) -> Result<Vec<f32>> {
        let mut pooled = vec![0.0; states.shape()[1]];
        let tokens = Reduction::over(&[0]);
        let out = pooled.as_mut_slice().into();
        match self.pooling {
            Pooling::First => tokens.max(states.narrowed(0, 0..1)?, out)?,
            Pooling::Max => tokens.max(states, out)?,
            Pooling::Mean => tokens.mean(states, out)?,
        }
        if self.normalize {
            let length = sum_squares(&pooled).sqrt().max(1e-12);
            combine_in_place(Op::Mul, &mut pooled, Operand::Scalar(1.0 / length))?;
        }
        Ok(pooled)
    }
}

impl Pooling {
    /// Newer files name the mode; older ones have a flag for each.
    fn read(config: &Config) -> Result<Self> {
        let mut modes: Vec<String> = config.get("pooling_mode")?.into_iter().collect();
        if modes.is_empty() {
            for flag in [
                "cls_token",
                "max_tokens",
                "mean_tokens",
                "mean_sqrt_len_tokens",
                "weightedmean_tokens",
                "lasttoken",
            ] {
                if config.get(&format!("pooling_mode_{flag}"))?.unwrap_or(flag == "mean_tokens") {
                    modes.push(flag.to_owned());
                }
            }
        }
        Ok(match &*modes.join(" and ") {
            "cls" | "cls_token" => Self::First,
            "max" | "max_tokens" => Self::Max,
            "mean" | "mean_tokens" => Self::Mean,
            other => {
                bail!("pooling by {other:?} is not implemented (only one of cls, max and mean is)")
            }
        })
    }
}
