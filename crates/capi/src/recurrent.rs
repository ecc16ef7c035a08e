//! Linear attention and the causal convolution, on the caller's state.

use tilewise_recurrent::{CausalConv, LinearAttention, State, Tokens};

use crate::arguments::{self, array};
use crate::status::{Result, guarded, require};
use crate::tensor::{Argument, output, state_output};
use crate::threads::on_threads;
use crate::{Status, Tensor, Threads};

/// The `TILEWISE_F32` state of one sequence, or of a ragged batch. Any strides will do.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RecurrentState {
    /// Is read and written. For a batch it has a further first axis, of sequences.
    pub state: *const Tensor,
    /// If not null, the state to start from, with the same shape. `state` is then only written.
    pub initial: *const Tensor,
    /// For a batch, how many of the tokens each sequence takes. It is null for one sequence.
    pub lens: *const usize,
}

/// The options of linear attention. Set `size`, and leave zero in what you do not need.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct LinearAttentionOptions {
    /// `sizeof(tilewise_linear_attention_options)`. It lets later releases add fields.
    pub size: usize,
    /// The factor on the output. 0 means `1 / sqrt(key_dim)`.
    pub scale: f32,
    /// If not 0, each query and key is first divided by `sqrt(sum of squares + epsilon)`.
    pub epsilon: f32,
    /// If not 0, head `h` reads key head `h % key_heads`, as in ggml, and not `h / (heads / key_heads)`.
    pub tiled_heads: usize,
    /// `[tokens, heads]`. It makes the update that of the delta rule, `d = beta (v - S^T k)`.
    pub beta: *const Tensor,
    /// `[tokens, heads]`, in place of `beta`. It makes the update that of Mamba-2, `d = dt v`.
    pub step_size: *const Tensor,
}

/// For each token: `S = exp(log_decay) S + k d^T`, and `out = scale S^T q`, where `d` is `v` unless the
/// options say otherwise. `queries` and `keys` are `[tokens, key_heads, key_dim]`, `values` and `out` are
/// `[tokens, heads, value_dim]`, and `log_decay` is `[tokens, heads]` or `[tokens, heads, key_dim]`. A
/// sequence's state is `[heads, key_dim, value_dim]`. Results are bit-identical in any batch and any chunks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tilewise_linear_attention(
    queries: Option<&Tensor>,
    keys: Option<&Tensor>,
    values: Option<&Tensor>,
    log_decay: Option<&Tensor>,
    state: Option<&RecurrentState>,
    out: Option<&Tensor>,
    options: *const LinearAttentionOptions,
    threads: Option<&Threads>,
) -> Status {
    // SAFETY: the header's rule covers each pointer, and any bits are valid for the options.
    guarded(|| unsafe {
        let options = arguments::options(options)?;
        let (q, k) = (Argument::new("queries", queries)?, Argument::new("keys", keys)?);
        let (v, g) = (Argument::new("values", values)?, Argument::new("log_decay", log_decay)?);
        let beta = Argument::optional("options.beta", options.beta.as_ref())?;
        let dt = Argument::optional("options.step_size", options.step_size.as_ref())?;
        require!(beta.is_none() || dt.is_none(), "options has both beta and step_size");
        let mut tokens = Tokens::new(q.floats()?, k.floats()?, v.floats()?, g.floats()?);
        if let Some(factors) = beta.or(dt) {
            tokens = if beta.is_some() {
                tokens.beta(factors.floats()?)
            } else {
                tokens.step_size(factors.floats()?)
            };
        }
        let mut rule = LinearAttention::new();
        rule = if options.scale == 0.0 { rule } else { rule.scale(options.scale) };
        rule = if options.epsilon == 0.0 { rule } else { rule.normalize(options.epsilon) };
        rule = if options.tiled_heads == 0 { rule } else { rule.tiled_heads() };
        let inputs = [
            q.bytes(),
            k.bytes(),
            v.bytes(),
            g.bytes(),
            beta.or(dt).map_or(&[], |factors| factors.bytes()),
        ];
        let (state, out) = outputs(state, out, &inputs)?;
        on_threads(threads, || Ok(rule.run(tokens, state, out)?))
    })
}

/// The depthwise causal convolution of `x`, which like `out` is `[tokens, channels]`. `weight` is
/// `[channels, taps]`, and its last tap meets the current token. `bias` is null, or has a value for each
/// channel. If `swish` is not 0, that function follows. A sequence's state is its last `[taps - 1, channels]` inputs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tilewise_causal_conv(
    x: Option<&Tensor>,
    weight: Option<&Tensor>,
    bias: *const f32,
    swish: usize,
    state: Option<&RecurrentState>,
    out: Option<&Tensor>,
    threads: Option<&Threads>,
) -> Status {
    // SAFETY: the header's rule covers each pointer, and a `bias` has a value for each channel.
    guarded(|| unsafe {
        let (x, weight) = (Argument::new("x", x)?, Argument::new("weight", weight)?);
        let channels = weight.shape().first().filter(|_| !bias.is_null()).copied();
        let bias = array("bias", bias, channels.unwrap_or(0))?;
        let mut conv = CausalConv::new(weight.floats()?);
        conv = if channels.is_some() { conv.bias(bias) } else { conv };
        conv = if swish == 0 { conv } else { conv.swish() };
        let bias_bytes = array("bias", bias.as_ptr().cast(), size_of_val(bias))?;
        let (state, out) = outputs(state, out, &[x.bytes(), weight.bytes(), bias_bytes])?;
        on_threads(threads, || Ok(conv.run(x.floats()?, state, out)?))
    })
}

/// The state and the output, once neither overlaps anything else.
///
/// # Safety
///
/// The header's rule holds for the pointers in `state` and for each tensor's data, for the lifetime `'a`.
unsafe fn outputs<'a>(
    state: Option<&RecurrentState>,
    out: Option<&'a Tensor>,
    inputs: &[&[u8]],
) -> Result<(State<'a>, tilewise_recurrent::DynViewMut<'a>)> {
    let RecurrentState { state, initial, lens } = *arguments::required("state", state)?;
    // SAFETY: every pointer is valid by this function's condition, and `lens` has a length for each
    // sequence. Each output is checked against all other memory before it is borrowed.
    unsafe {
        let initial = Argument::optional("state.initial", initial.as_ref())?;
        let written = [Argument::new("state.state", state.as_ref())?, Argument::new("out", out)?];
        let sequences = written[0].shape().first().filter(|_| !lens.is_null()).copied();
        let lens = array("state.lens", lens, sequences.unwrap_or(0))?;
        let lens_bytes = array("state.lens", lens.as_ptr().cast(), size_of_val(lens))?;
        for argument in &written {
            argument.check_apart_from(inputs)?;
            argument
                .check_apart_from(&[initial.map_or(&[], |initial| initial.bytes()), lens_bytes])?;
        }
        let out = output(out, &[written[0].bytes()])?;
        let view = state_output(written[0])?;
        let state = if sequences.is_some() { State::batch(view, lens) } else { view.into() };
        Ok((
            match initial {
                Some(initial) => state.starting_from(initial.singles()?),
                None => state,
            },
            out,
        ))
    }
}
