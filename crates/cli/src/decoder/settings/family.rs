//! The architectures that the decoder takes, and what tells them apart.

use anyhow::{Context, Result};
use serde_json::json;
use tilewise_primitives::Function;

use crate::files::Config;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    Qwen3_5,
    Qwen3_5Moe,
    Gemma2,
    Gemma3,
}

use Family::*;

/// Each one's `model_type` and classes in transformers.
const IN_TRANSFORMERS: [(&str, Family, &[&str]); 12] = [
    ("llama", Llama, &["LlamaForCausalLM", "LLaMAForCausalLM"]),
    ("mistral", Mistral, &["MistralForCausalLM"]),
    ("qwen2", Qwen2, &["Qwen2ForCausalLM"]),
    ("qwen3", Qwen3, &["Qwen3ForCausalLM"]),
    ("qwen3_moe", Qwen3Moe, &["Qwen3MoeForCausalLM"]),
    ("qwen3_5_text", Qwen3_5, &["Qwen3_5ForCausalLM"]),
    ("qwen3_5", Qwen3_5, &["Qwen3_5ForConditionalGeneration"]),
    ("qwen3_5_moe_text", Qwen3_5Moe, &["Qwen3_5MoeForCausalLM"]),
    ("qwen3_5_moe", Qwen3_5Moe, &["Qwen3_5MoeForConditionalGeneration"]),
    ("gemma2", Gemma2, &["Gemma2ForCausalLM"]),
    ("gemma3_text", Gemma3, &["Gemma3ForCausalLM"]),
    ("gemma3", Gemma3, &["Gemma3ForConditionalGeneration"]),
];

/// llama.cpp's converter writes a Mistral as a Llama.
const IN_GGUF: [(&str, Family); 8] = [
    ("llama", Llama),
    ("qwen2", Qwen2),
    ("qwen3", Qwen3),
    ("qwen3moe", Qwen3Moe),
    ("qwen35", Qwen3_5),
    ("qwen35moe", Qwen3_5Moe),
    ("gemma2", Gemma2),
    ("gemma3", Gemma3),
];

impl Family {
    pub(super) fn of_transformers(config: &Config) -> Result<Self> {
        config.only("model_type", &IN_TRANSFORMERS.map(|(name, ..)| json!(name)))?;
        let model_type: Option<String> = config.get("model_type")?;
        let mut known = IN_TRANSFORMERS.to_vec();
        known.retain(|(name, ..)| model_type.as_ref().is_none_or(|given| given == name));
        let classes = known.iter().flat_map(|(.., classes)| *classes);
        config.only("architectures", &Vec::from_iter(classes.map(|class| json!([class]))))?;
        let class: Option<[String; 1]> = config.get("architectures")?;
        let is_named = |classes: &[&str]| {
            model_type.is_some()
                || class.as_ref().is_some_and(|[class]| classes.contains(&&**class))
        };
        let found = known.into_iter().find(|(.., classes)| is_named(classes));
        found.map(|(_, family, _)| family).context("config.json has no model_type")
    }

    /// Also gives the name that the model's keys start with.
    pub(super) fn of_gguf(metadata: &Config) -> Result<(&'static str, Self)> {
        const KEY: &str = "general.architecture";
        metadata.only(KEY, &IN_GGUF.map(|(name, _)| json!(name)))?;
        metadata.only("general.type", &[json!("model")])?;
        let given: String = metadata.require(KEY)?;
        IN_GGUF.into_iter().find(|(name, _)| *name == given).context(KEY)
    }

    /// A Gemma scales its embedding by the root of its width.
    pub(crate) fn is_gemma(self) -> bool {
        matches!(self, Gemma2 | Gemma3)
    }

    pub(crate) fn has_output_norms(self) -> bool {
        self.is_gemma()
    }

    pub(crate) fn has_head_norms(self) -> bool {
        matches!(self, Qwen3 | Qwen3Moe | Qwen3_5 | Qwen3_5Moe | Gemma3)
    }

    /// Whether some layers have linear attention.
    pub(crate) fn is_hybrid(self) -> bool {
        matches!(self, Qwen3_5 | Qwen3_5Moe)
    }

    /// Whether each head's result is multiplied by the sigmoid of a gate.
    pub(crate) fn gates_attention(self) -> bool {
        self.is_hybrid()
    }

    pub(super) fn has_experts(self) -> bool {
        matches!(self, Qwen3Moe | Qwen3_5Moe)
    }

    pub(crate) fn activation(self) -> Function {
        if self.is_gemma() { Function::GeluTanh } else { Function::Swish }
    }
}
