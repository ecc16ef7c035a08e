//! The decoder that every family of models configures, and its weights.

mod attention;
mod buffer;
mod delta_net;
#[cfg(test)]
mod divergence;
mod feed_forward;
mod names;
mod other_layouts;
mod session;
mod settings;
mod states;

use anyhow::Result;
use delta_net::DeltaNet;
use feed_forward::FeedForward;
use names::Names;
pub(crate) use session::Session;
pub(crate) use settings::Settings;
pub(crate) use states::ROLLBACK_TOKENS;
use tilewise_flash_core::Scoring;
use tilewise_primitives::Linear;

use crate::files::Tensors;
use crate::loader::{Biases, Loader, Quantization};

pub(crate) struct Decoder {
    pub(crate) settings: Settings,
    embedding: Linear,
    layers: Vec<Layer>,
    final_norm: Vec<f32>,
    /// `None` if it is the embedding.
    head: Option<Linear>,
    scoring: Scoring<'static>,
}

struct Layer {
    attention_norms: Norms,
    mixer: Mixer,
    attention_out: Linear,
    feed_forward_norms: Norms,
    feed_forward: FeedForward,
}

/// What mixes the tokens in a layer.
enum Mixer {
    Softmax(Projections),
    DeltaNet(DeltaNet),
}

/// What comes before softmax attention.
struct Projections {
    qkv: Linear,
    /// The weights of a norm over each head of Q, and of K.
    head_norms: Option<[Vec<f32>; 2]>,
}

/// The weights of the norms round one branch off the residual stream.
struct Norms {
    input: Vec<f32>,
    output: Option<Vec<f32>>,
}

impl Decoder {
    pub(crate) fn load(
        settings: Settings,
        weights: &Tensors,
        Quantization { weights: precision, activations }: Quantization,
    ) -> Result<Self> {
        let Settings { names, hidden, .. } = settings;
        let weights = &other_layouts::in_usual_layout(weights, &settings)?;
        // The largest tensors come first, while there is room to hold them twice.
        let of_vocabulary = |name| {
            let loader = Loader::new(weights, precision.of_vocabulary(), activations);
            loader.load("", &[(name, settings.vocabulary)], hidden, Biases::None)
        };
        let [embedding, head] = vocabulary_tensors(names, settings.tied, weights)?;
        let head = (head != embedding).then(|| of_vocabulary(head)).transpose()?;
        let embedding = of_vocabulary(embedding)?;

        let loader = Loader::new(weights, precision, activations);
        let layers = (0..settings.layers).map(|index| Layer::load(&settings, &loader, index));
        let layers = layers.collect::<Result<_>>()?;
        let final_norm = weights.vector(&format!("{}.weight", names.final_norm), hidden)?;
        weights.check_all_read()?;

        let mut scoring = activations.scoring();
        if let Some(scale) = settings.score_scale {
            scoring = scoring.scale(scale);
        }
        if let Some(cap) = settings.score_cap {
            scoring = scoring.soft_cap(cap);
        }
        Ok(Self { settings, embedding, layers, final_norm, head, scoring })
    }

    /// How many prompt tokens to process at once.
    ///
    /// A product reads its weights again for about every 256 rows, so more would only take memory and
    /// push the activations out of L3. An expert gets few of the rows, and so gains from more.
    pub(crate) fn default_chunk(&self) -> usize {
        if self.settings.experts.iter().any(Option::is_some) { 512 } else { 256 }
    }
}

impl Layer {
    fn load(settings: &Settings, loader: &Loader<'_>, index: usize) -> Result<Self> {
        let Settings { family, names, hidden, heads, kv_heads, head_dim, .. } = *settings;
        let prefix = &format!("{}.{index}.", names.layers);
        let vector = |name, len| loader.weights.vector(&format!("{prefix}{name}.weight"), len);
        let norms = |[input, output]: [&'static str; 2]| -> Result<_> {
            let output = family.has_output_norms().then(|| vector(output, hidden)).transpose()?;
            Ok(Norms { input: vector(input, hidden)?, output })
        };
        let head_norms = |[q, k]: [&'static str; 2]| -> Result<_> {
            Ok([vector(q, head_dim)?, vector(k, head_dim)?])
        };
        let (mixer, attention_out) = if let Some(sizes) = settings.delta_net_of(index) {
            let earlier = (0..index).filter_map(|layer| settings.delta_net_of(layer)).count();
            let (out, inner) = ([(names.delta_net.out, hidden)], sizes.heads * sizes.value_dim);
            (
                Mixer::DeltaNet(DeltaNet::load(settings, sizes, loader, prefix, earlier)?),
                loader.load(prefix, &out, inner, Biases::None)?,
            )
        } else {
            let ([q, k, v], keys) = (names.qkv, kv_heads * head_dim);
            let qkv = [(q, settings.projected_heads() * head_dim), (k, keys), (v, keys)];
            let projections = Projections {
                qkv: loader.load(prefix, &qkv, hidden, settings.qkv_biases)?,
                head_norms: family
                    .has_head_norms()
                    .then(|| head_norms(names.head_norms))
                    .transpose()?,
            };
            let out = [(names.attention_out, hidden)];
            (
                Mixer::Softmax(projections),
                loader.load(prefix, &out, heads * head_dim, settings.attention_out_biases)?,
            )
        };
        Ok(Self {
            attention_norms: norms(names.attention_norms)?,
            mixer,
            attention_out,
            feed_forward_norms: norms(names.feed_forward_norms)?,
            feed_forward: FeedForward::load(settings, loader, prefix, index)?,
        })
    }
}

/// The tensors that serve as the embedding and as the output layer. As in transformers, either of
/// two tied ones stands for the other, and two that differ are not tied.
fn vocabulary_tensors(names: &Names, tied: bool, weights: &Tensors) -> Result<[&'static str; 2]> {
    let [embedding, head] = [names.embedding, names.head].map(|name| format!("{name}.weight"));
    Ok(if tied && (!weights.contains(&head) || weights.are_same([&embedding, &head])?) {
        [names.embedding; 2]
    } else if tied && !weights.contains(&embedding) {
        [names.head; 2]
    } else {
        [names.embedding, names.head]
    })
}
