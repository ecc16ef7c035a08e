//! The sizes and options of a decoder.

mod family;
mod gguf;
mod gguf_keys;
mod rotary;
mod transformers;

use anyhow::{Result, ensure};
use family::Family;
use tilewise_primitives::{Norm, Rotary};

use super::names::Names;
use crate::files::{Config, ModelFiles};
use crate::loader::Biases;

/// Far above any real model's heads, layers or experts, and small enough to list them before any
/// tensor is checked.
const MAX_COUNT: usize = 1 << 16;

pub(crate) struct Settings {
    pub(super) family: Family,
    pub(super) names: &'static Names,
    pub(super) layers: usize,
    pub(super) hidden: usize,
    pub(super) intermediate: usize,
    pub(super) heads: usize,
    pub(super) kv_heads: usize,
    pub(super) head_dim: usize,
    pub(crate) vocabulary: usize,
    pub(crate) max_positions: usize,
    pub(super) tied: bool,
    pub(super) qkv_biases: Biases,
    pub(super) attention_out_biases: Biases,
    pub(super) mlp_biases: Biases,
    pub(super) epsilon: f32,
    /// Whether a norm's weights are stored less one.
    norms_add_one: bool,
    pub(super) score_scale: Option<f32>,
    pub(super) score_cap: Option<f32>,
    pub(super) logit_cap: Option<f32>,
    /// The global kind of layer, and then the local kind if there is one.
    pub(super) reaches: Vec<Reach>,
    pub(super) reach_of_layer: Vec<usize>,
    /// For each layer, its mixture if it has one.
    pub(super) experts: Vec<Option<Experts>>,
    /// The sizes of the layers of linear attention, and for each layer whether it is one.
    pub(super) delta_net: Option<DeltaSizes>,
    are_recurrent: Vec<bool>,
}

#[derive(Clone, Copy)]
pub(super) struct DeltaSizes {
    pub(super) key_heads: usize,
    pub(super) heads: usize,
    pub(super) key_dim: usize,
    pub(super) value_dim: usize,
    pub(super) taps: usize,
    /// llama.cpp's converter reorders the heads, and stores `-exp(A_log)`.
    pub(super) is_gguf: bool,
}

impl DeltaSizes {
    /// Reads the sizes from these keys, each with its default, in the order of the fields.
    fn read(config: &Config, keys: [(&str, Option<usize>); 5], is_gguf: bool) -> Result<Self> {
        let [key_heads, heads, key_dim, value_dim, taps] =
            keys.map(|(key, default)| count(config, key, default));
        let (key_heads, heads) = (key_heads?, heads?);
        ensure!(
            heads.is_multiple_of(key_heads),
            "{} is {key_heads}, which does not divide the {heads} heads",
            keys[0].0
        );
        Ok(Self {
            key_heads,
            heads,
            key_dim: key_dim?,
            value_dim: value_dim?,
            taps: taps?,
            is_gguf,
        })
    }

    /// The channels of the convolution: all of Q, K and V.
    pub(super) fn channels(&self) -> usize {
        2 * self.key_heads * self.key_dim + self.heads * self.value_dim
    }
}

/// How far back a kind of layer sees, and how it tells positions.
pub(super) struct Reach {
    /// The keys that a query sees before its own.
    pub(super) left: Option<usize>,
    pub(super) rotary: Rotary,
}

#[derive(Clone, Copy)]
pub(super) struct Experts {
    pub(super) count: usize,
    /// How many each token goes to.
    pub(super) chosen: usize,
    pub(super) width: usize,
    /// Whether the weights of those are made to add up to 1.
    pub(super) renormalizes: bool,
    /// The width of an expert that every token goes to, if there is one.
    pub(super) shared_width: Option<usize>,
}

impl Settings {
    /// A model of another kind is refused before more of it is fetched.
    pub(crate) fn read(files: &ModelFiles) -> Result<Self> {
        match files.gguf_metadata() {
            Some(metadata) => gguf::read(metadata, files),
            None => transformers::read(files),
        }
    }

    /// The sizes of a layer, if it is one of linear attention.
    pub(super) fn delta_net_of(&self, layer: usize) -> Option<DeltaSizes> {
        self.delta_net.filter(|_| self.are_recurrent[layer])
    }

    /// The heads that Q's projection gives, with any gates.
    pub(super) fn projected_heads(&self) -> usize {
        self.heads * (1 + usize::from(self.family.gates_attention()))
    }

    pub(super) fn norm<'a>(&self, weight: &'a [f32]) -> Norm<'a> {
        let norm = Norm::rms(weight, self.epsilon);
        if self.norms_add_one { norm.one_plus_weight() } else { norm }
    }
}

/// A size that is used before any tensor's shape has confirmed it.
fn count(config: &Config, key: &str, default: Option<usize>) -> Result<usize> {
    let count = config.size(key, default)?;
    ensure!(count <= MAX_COUNT, "{key} is {count}, but the limit is {MAX_COUNT}");
    Ok(count)
}

fn kv_heads(config: &Config, key: &str, default: usize, heads: usize) -> Result<usize> {
    let kv_heads = config.size(key, Some(default))?;
    ensure!(
        heads.is_multiple_of(kv_heads),
        "{key} is {kv_heads}, which does not divide the {heads} heads"
    );
    Ok(kv_heads)
}

fn chosen_experts(config: &Config, key: &str, default: Option<usize>, of: usize) -> Result<usize> {
    let chosen = config.size(key, default)?;
    ensure!(chosen <= of, "{key} is {chosen}, but there are {of} experts");
    Ok(chosen)
}

fn positive(config: &Config, key: &str, default: Option<f32>) -> Result<Option<f32>> {
    let value = config.get_or(key, default)?;
    if let Some(value) = value {
        ensure!(value > 0.0 && value.is_normal(), "{key} is {value}, but it must be positive");
    }
    Ok(value)
}

/// The positions that rotary scaling by `factor` gives a model that was `trained` on so many. Files
/// differ in whether the `stated` number counts them already.
fn scaled_positions(family: Family, stated: usize, trained: usize, factor: f64) -> usize {
    // Gemma 3 states the scaled number, and not the one that it was trained on.
    if family == Family::Gemma3 && trained == stated {
        return stated;
    }
    stated.max((trained as f64 * factor).min(u32::MAX.into()) as usize)
}

/// True for each layer but every `period`th.
fn all_but_every(period: usize, layers: usize) -> Vec<bool> {
    (1..=layers).map(|number| !number.is_multiple_of(period)).collect()
}
