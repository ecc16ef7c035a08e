//! Qwen3.5's layers of linear attention: a gated delta rule behind a short convolution.

use anyhow::Result;
use tilewise_primitives::{
    Function, Gemm, Linear, Norm, Op, View, ViewMut, combine_view_in_place, map_view_in_place,
};
use tilewise_recurrent::{CausalConv, LinearAttention, Tokens};

use super::Settings;
use super::feed_forward::Scratch;
use super::settings::DeltaSizes;
use super::states::States;
use crate::loader::{Biases, Loader};
use crate::rows::project;

/// Added to the sum of squares of each query and key.
const KEY_EPSILON: f32 = 1e-6;

pub(super) struct DeltaNet {
    /// Its place among the layers of linear attention.
    index: usize,
    /// Gives Q, K and V, then the output's gate, and then for each head its beta and its decay.
    input: Linear,
    /// As `[taps, channels]`.
    taps: Vec<f32>,
    decay_bias: Vec<f32>,
    /// `-exp(A_log)`, by which a head's step size is multiplied to give its log decay.
    decay_rate: Vec<f32>,
    norm: Vec<f32>,
}

impl DeltaNet {
    pub(super) fn load(
        settings: &Settings,
        sizes: DeltaSizes,
        loader: &Loader<'_>,
        prefix: &str,
        index: usize,
    ) -> Result<Self> {
        let (names, weights) = (&settings.names.delta_net, loader.weights);
        let (channels, DeltaSizes { heads, value_dim, taps, .. }) = (sizes.channels(), sizes);
        let named = |name: &str| format!("{prefix}{name}");
        let [qkv, gate, beta, decay] = names.inputs;
        let wide = loader.load(
            prefix,
            &[(qkv, channels), (gate, heads * value_dim)],
            settings.hidden,
            Biases::None,
        )?;
        // These are tiny, and an error in them lasts as long as the state does.
        let narrow = loader.as_stored().load(
            prefix,
            &[(beta, heads), (decay, heads)],
            settings.hidden,
            Biases::None,
        )?;

        let shape = if sizes.is_gguf { &[channels, taps][..] } else { &[channels, 1, taps] };
        let by_channel = weights.read(&named(names.convolution), shape)?.to_f32()?;
        let mut decay_rate = weights.vector(&named(names.decay_rate), heads)?;
        if !sizes.is_gguf {
            decay_rate.iter_mut().for_each(|rate| *rate = -rate.exp());
        }
        Ok(Self {
            index,
            input: Linear::concat([wide, narrow])?,
            taps: (0..taps)
                .flat_map(|tap| by_channel[tap..].iter().step_by(taps))
                .copied()
                .collect(),
            decay_bias: weights.vector(&named(names.decay_bias), heads)?,
            decay_rate,
            norm: weights.vector(&named(names.norm), value_dim)?,
        })
    }

    /// Takes the rows of `x` into the state, and returns what the output projection reads.
    pub(super) fn mix<'s>(
        &self,
        settings: &Settings,
        x: &[f32],
        states: &mut States,
        scratch: &'s mut Scratch,
    ) -> Result<&'s [f32]> {
        let sizes @ DeltaSizes { key_heads, heads, key_dim, value_dim, taps, .. } = states.sizes;
        let (tokens, channels, inner) =
            (x.len() / settings.hidden, sizes.channels(), heads * value_dim);
        let projected = scratch.projected.rows(tokens, self.input.outputs())?;
        project(&self.input, Gemm::new(), x, projected)?;
        let mut projected = ViewMut::new(projected, &[tokens, self.input.outputs()])?;
        let betas = channels + inner..channels + inner + heads;
        let decays = betas.end..betas.end + heads;
        map_view_in_place(Function::Sigmoid, projected.reborrow().narrowed(1, betas.clone())?)?;
        self.to_log_decay(projected.reborrow().narrowed(1, decays.clone())?)?;
        let projected = projected.as_view();

        let mut convolved =
            ViewMut::new(scratch.convolved.rows(tokens, channels)?, &[tokens, channels])?;
        let convolution =
            CausalConv::new(View::new(&self.taps, &[taps, channels])?.transposed()).swish();
        let steps = &states.steps(tokens);
        convolution.run(
            projected.narrowed(1, 0..channels)?,
            states.layer(self.index, steps),
            convolved.reborrow(),
        )?;

        let (convolved, keys) = (convolved.as_view(), key_heads * key_dim);
        let [q, k] = [0, keys].map(|start| {
            convolved.narrowed(1, start..start + keys)?.reshaped(&[tokens, key_heads, key_dim])
        });
        let shape = [tokens, heads, value_dim];
        let v = convolved.narrowed(1, 2 * keys..channels)?.reshaped(&shape)?;
        let inputs = Tokens::new(q?, k?, v, projected.narrowed(1, decays)?)
            .beta(projected.narrowed(1, betas)?);
        let rule = LinearAttention::new().normalize(KEY_EPSILON);
        let rule = if sizes.is_gguf { rule.tiled_heads() } else { rule };
        let mixed = scratch.mixed.rows(tokens, inner)?;
        rule.run(inputs, states.layer(self.index, steps), ViewMut::new(mixed, &shape)?)?;

        let gate = projected.narrowed(1, channels..channels + inner)?.reshaped(&shape)?;
        Norm::rms(&self.norm, settings.epsilon)
            .gate(Function::Swish, gate)
            .run_in_place(ViewMut::new(mixed, &shape)?)?;
        Ok(mixed)
    }

    /// `decay_rate * softplus(x + decay_bias)`.
    fn to_log_decay(&self, mut x: ViewMut<'_, f32>) -> Result<()> {
        combine_view_in_place(Op::Add, x.reborrow(), View::from(&self.decay_bias[..]))?;
        map_view_in_place(Function::Softplus, x.reborrow())?;
        Ok(combine_view_in_place(Op::Mul, x, View::from(&self.decay_rate[..]))?)
    }
}
