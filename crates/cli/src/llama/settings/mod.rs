//! The sizes and options of a Llama model.

mod gguf;
mod transformers;

use anyhow::Result;
use tilewise_primitives::Rotary;

use super::names::Names;
use crate::files::ModelFiles;
use crate::linear::Biases;

/// Far above any real head, and small enough to make its frequencies before any tensor is checked.
const MAX_HEAD_DIM: usize = 1 << 16;

pub(crate) struct Settings {
    pub(crate) names: &'static Names,
    pub(crate) layers: usize,
    pub(crate) hidden: usize,
    pub(crate) intermediate: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) vocabulary: usize,
    pub(crate) max_positions: usize,
    pub(crate) epsilon: f32,
    pub(crate) tied: bool,
    pub(crate) attention_biases: Biases,
    pub(crate) mlp_biases: Biases,
    pub(crate) rotary: Rotary,
}

impl Settings {
    /// A model of another kind is refused before more of it is fetched.
    pub(crate) fn read(files: &ModelFiles) -> Result<Self> {
        let Some(metadata) = files.gguf_metadata() else { return transformers::read(files) };
        gguf::check_architecture(metadata)?;
        gguf::read(metadata, files.weights()?)
    }
}
