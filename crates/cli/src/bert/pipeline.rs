//! What sentence-transformers does before and after the encoder.

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use serde_json::json;
use tilewise_primitives::{Op, Operand, View, combine_in_place};
use tilewise_reduce::sum_squares;

use super::Bert;
use super::pooling::Pooling;
use super::reader::Reader;
use crate::files::{Config, ModelFiles};
use crate::loader::Quantization;

pub(crate) struct Pipeline {
    pub(crate) encoder: Bert,
    reader: Reader,
    /// Goes before each text.
    prompt: String,
    /// The leading tokens that are not pooled.
    skipped: usize,
    pooling: Pooling,
    normalize: bool,
    kept_dims: usize,
}

#[derive(Deserialize)]
struct Module {
    path: String,
    r#type: String,
}

impl Pipeline {
    /// A plain BERT, with no `modules.json`, is pooled by its mean and not normalised.
    pub(crate) fn load(files: &ModelFiles, quantization: Quantization) -> Result<Self> {
        ensure!(
            files.gguf_metadata().is_none(),
            "only generate, chat and tokenize read GGUF files"
        );
        let listed = files.optional_config("modules.json")?;
        let modules: Vec<Module> = listed.map_or(Ok(Vec::new()), |list| list.whole())?;
        let mut encoder_files = files.subfolder("")?;
        let mut pooling = Pooling::default();
        let mut normalize = false;
        for (place, Module { path, r#type }) in modules.iter().enumerate() {
            let class = r#type.strip_prefix("sentence_transformers.");
            let own_files = files.subfolder(path)?;
            match class.and_then(|class| class.rsplit('.').next()) {
                Some("Transformer") if place == 0 => encoder_files = own_files,
                Some("Pooling") if !normalize => {
                    pooling = Pooling::read(&own_files.config("config.json")?)?;
                }
                Some("Normalize") => {
                    if let Some(config) = own_files.nearby_config("config.json")? {
                        config.only("module_input_name", &[json!("sentence_embedding")])?;
                        config.only("module_output_name", &[json!("sentence_embedding")])?;
                    }
                    normalize = true;
                }
                _ => bail!("modules.json lists {type}, which is not implemented in that place"),
            }
        }

        let mut prompt = String::new();
        let mut kept_dims = usize::MAX;
        if !modules.is_empty()
            && let Some(config) = files.nearby_config("config_sentence_transformers.json")?
        {
            config.only("model_type", &[json!("SentenceTransformer")])?;
            prompt = default_prompt(&config)?;
            if config.section("truncate_dim").is_some() {
                kept_dims = config.size("truncate_dim", None)?;
            }
        }

        let encoder = Bert::load(&encoder_files, quantization)?;
        let reader = Reader::load(&encoder_files, encoder.max_positions, !modules.is_empty())?;
        files.check_unmodified()?;
        let is_all_pooled = pooling.includes_prompt || prompt.is_empty();
        let skipped = if is_all_pooled { 0 } else { reader.leading_tokens(&prompt)? };
        Ok(Self { encoder, reader, prompt, skipped, pooling, normalize, kept_dims })
    }

    /// The encoder's input for a text, and whether the text had to be cut.
    pub(crate) fn tokens(&self, mut text: String) -> Result<(Vec<u32>, bool)> {
        text.insert_str(0, &self.prompt);
        self.reader.tokens(&text)
    }

    /// One text's embedding, from its `[tokens, hidden]` states.
    pub(crate) fn embedding(&self, states: View<'_, f32>) -> Result<Vec<f32>> {
        let mut pooled = self.pooling.run(states, self.skipped)?;
        if self.normalize {
            let length = sum_squares(&pooled).sqrt().max(1e-12);
            combine_in_place(Op::Mul, &mut pooled, Operand::Scalar(1.0 / length))?;
        }
        pooled.truncate(self.kept_dims);
        Ok(pooled)
    }
}

fn default_prompt(config: &Config) -> Result<String> {
    let Some(name) = config.get::<String>("default_prompt_name")? else { return Ok(String::new()) };
    let mut prompts: HashMap<String, Option<String>> = config.get("prompts")?.unwrap_or_default();
    match prompts.remove(&name) {
        Some(prompt) => Ok(prompt.unwrap_or_default()),
        // Every model has these two, empty unless it says otherwise.
        None if name == "query" || name == "document" => Ok(String::new()),
        None => bail!("default_prompt_name is {name:?}, but no prompt has that name"),
    }
}
