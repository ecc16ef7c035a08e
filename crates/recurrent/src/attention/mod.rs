//! Linear attention: its options, its checks, and cutting a call into tasks.

mod block;
mod head;
mod kernel;
mod strip;

use head::HeadTask;
use tilewise_dtypes::internal::same_shape;
use tilewise_dtypes::{AnyFloat, Result, View, ViewMut, ensure};
use tilewise_strided::{Raw, RawMut};

use self::block::{Sizes, TokenBlock};
use self::strip::MAX_STRIP;
use crate::State;
use crate::cache::Part;
use crate::state::Storage;
use crate::work::Workers;

/// The inputs of [`LinearAttention::run`], with the tokens of all sequences end to end.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Tokens<'a> {
    queries: Raw<'a>,
    keys: Raw<'a>,
    values: Raw<'a>,
    log_decay: Raw<'a>,
    /// Beta, or the step size.
    factors: Option<Raw<'a>>,
    is_delta_rule: bool,
}

impl<'a> Tokens<'a> {
    /// `queries` and `keys` are `[tokens, key_heads, key_dim]`, and `values` is `[tokens, heads,
    /// value_dim]`. `log_decay` is `[tokens, heads]`, or `[tokens, heads, key_dim]` for a decay for
    /// each channel, as in Kimi Linear.
    pub fn new<Q: AnyFloat, K: AnyFloat, V: AnyFloat, G: AnyFloat>(
        queries: View<'a, Q>,
        keys: View<'a, K>,
        values: View<'a, V>,
        log_decay: View<'a, G>,
    ) -> Self {
        let (queries, keys, values, log_decay) =
            (Raw::new(queries), Raw::new(keys), Raw::new(values), Raw::new(log_decay));
        Self { queries, keys, values, log_decay, factors: None, is_delta_rule: false }
    }

    /// Makes it the delta rule, `d = beta (v - Sᵀk)`, in place of any step size. `beta` is `[tokens, heads]`.
    pub fn beta<T: AnyFloat>(self, beta: View<'a, T>) -> Self {
        Self { factors: Some(Raw::new(beta)), is_delta_rule: true, ..self }
    }

    /// Makes it `d = dt v`, as in Mamba-2, in place of any beta. `dt` is `[tokens, heads]`.
    pub fn step_size<T: AnyFloat>(self, dt: View<'a, T>) -> Self {
        Self { factors: Some(Raw::new(dt)), is_delta_rule: false, ..self }
    }

    fn decays_by_channel(&self) -> bool {
        self.log_decay.shape().len() == 3
    }

    /// The tokens, the heads, and the sizes of a key and of a value.
    fn check(&self) -> Result<[usize; 4]> {
        for (argument, view) in [("keys", &self.keys), ("values", &self.values)] {
            let rank = view.shape().len();
            ensure!(rank == 3, Shape, "{argument} has {rank} axes, but 3 are expected");
        }
        let (&[tokens, key_heads, key_dim], &[_, heads, value_dim]) =
            (self.keys.shape(), self.values.shape())
        else {
            unreachable!("both have three axes")
        };
        same_shape("queries", self.queries.shape(), self.keys.shape())?;
        same_shape("values", self.values.shape(), &[tokens, heads, value_dim])?;
        ensure!(
            heads.is_multiple_of(key_heads),
            Shape,
            "values has {heads} heads, which {key_heads} key heads do not divide"
        );
        let decays = [tokens, heads, key_dim];
        same_shape(
            "log_decay",
            self.log_decay.shape(),
            &decays[..2 + usize::from(self.decays_by_channel())],
        )?;
        if let Some(factors) = &self.factors {
            same_shape(
                if self.is_delta_rule { "beta" } else { "dt" },
                factors.shape(),
                &[tokens, heads],
            )?;
        }
        Ok([tokens, heads, key_dim, value_dim])
    }
}

/// The recurrence of the gated delta rule and of Mamba-2. Each head has a state `S` of `[key_dim,
/// value_dim]`, and for each token:
///
/// ```text
/// S = exp(log_decay) S
/// d = beta (v - Sᵀk), or dt v, or v
/// S = S + k dᵀ
/// out = scale Sᵀq
/// ```
///
/// Outputs and states are bit-identical for any threads and any batch, and whether the tokens come
/// at once, in chunks, or one by one.
///
/// Subnormal numbers are slow, so a state never decays to them: whenever it decays, 2^-100 is added
/// to it, and a decay below 2^-64 counts as 0.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[must_use]
pub struct LinearAttention {
    scale: Option<f32>,
    epsilon: Option<f32>,
    has_tiled_heads: bool,
}

impl LinearAttention {
    /// With a scale of `1 / sqrt(key_dim)`. Head `h` reads key head `h / (heads / key_heads)`, as in
    /// transformers.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the factor on the output. Mamba-2 has 1.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// First divides each query and key by `sqrt(sum of squares + epsilon)`.
    pub fn normalize(self, epsilon: f32) -> Self {
        Self { epsilon: Some(epsilon), ..self }
    }

    /// Has head `h` read key head `h % key_heads`, which is the order in GGUF files.
    pub fn tiled_heads(self) -> Self {
        Self { has_tiled_heads: true, ..self }
    }

    /// Takes the tokens into the state, and writes `out`, which has the shape of the values.
    ///
    /// # Errors
    ///
    /// If a shape or an option is wrong, a handle is stale, a cache is full, or memory runs out.
    /// Nothing is written then.
    pub fn run<'s, T: AnyFloat>(
        &self,
        tokens: Tokens<'_>,
        state: impl Into<State<'s>>,
        out: ViewMut<'_, T>,
    ) -> Result<()> {
        self.run_raw(&tokens, state.into(), RawMut::new(out))
    }

    fn run_raw(&self, inputs: &Tokens<'_>, state: State<'_>, out: RawMut<'_>) -> Result<()> {
        let [tokens, heads, key_dim, value_dim] = inputs.check()?;
        same_shape("out", out.shape(), inputs.values.shape())?;
        let (scale, epsilon) = (self.scale.unwrap_or(1.0), self.epsilon.unwrap_or(0.0));
        ensure!(scale.is_finite(), Parameter, "scale is {scale}, but it must be finite");
        ensure!(epsilon >= 0.0, Parameter, "epsilon is {epsilon}, but it must be at least 0");

        let is_empty = heads == 0 || value_dim == 0;
        let sizes = if is_empty { Sizes::default() } else { Sizes { key_dim, value_dim } };
        let work = [tokens, heads, key_dim].into_iter().fold(value_dim, usize::saturating_mul);
        let part = Part::Attention { decays_by_channel: inputs.decays_by_channel() };
        Workers::lend(work, TokenBlock::bytes(sizes), |mut workers| {
            state.with_sequences(
                part,
                &[heads, key_dim, value_dim],
                tokens,
                &mut |storage, sequences| {
                    if is_empty || sequences.is_empty() {
                        return;
                    }
                    // The columns of a state are independent, so a head is cut up if workers would be idle.
                    let strips = value_dim.div_ceil(MAX_STRIP);
                    let has_log = matches!(storage, Storage::Cached(layer) if layer.margin() > 0);
                    let wanted = if workers.count == 1 || has_log {
                        1
                    } else {
                        (4 * workers.count).div_ceil(sequences.len() * heads)
                    };
                    let width = strips.div_ceil(wanted) * MAX_STRIP;
                    let parts = value_dim.div_ceil(width);
                    workers.run(sequences.len() * heads * parts, &|scratch, index| {
                        let (sequence, head) =
                            (&sequences[index / parts / heads], index / parts % heads);
                        let columns =
                            index % parts * width..value_dim.min((index % parts + 1) * width);
                        let block =
                            TokenBlock::new(scratch, Sizes { key_dim, value_dim: columns.len() });
                        let mut task =
                            HeadTask { rule: self, inputs, out: &out, head, columns, block };
                        // SAFETY: this function owns the output and the states. Each index runs once,
                        // and stands for its own columns of one head of one sequence.
                        unsafe { task.run(storage, sequence) };
                    });
                },
            )
        })
    }
}
