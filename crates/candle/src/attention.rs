//! Attention on candle's tensors.

use candle_core::{Result, Tensor};
use tilewise_flash_core::{Context, Scoring, Visibility};

use crate::gradients::{first_tracked, refusing_backward};
use crate::tensor::{IntoCandle, filled, token_major, with_view};

/// Attention on tensors of `[batch, heads, tokens, dim]`, with any strides. None is copied.
///
/// `keys` and `values` may have fewer heads than `queries`. A `bias` broadcasts to
/// `[batch, heads, queries, keys]` and is added to the scores, so -inf hides a key. It takes the
/// place of any that `scoring` has.
///
/// The result has the queries' type. It lies token by token, so the usual
/// `.transpose(1, 2)?.reshape(..)` copies nothing.
///
/// # Errors
///
/// Unless all tensors hold f32, f16 or bf16 on the CPU, and their shapes and the options fit.
pub fn attention(
    queries: &Tensor,
    keys: &Tensor,
    values: &Tensor,
    bias: Option<&Tensor>,
    visibility: Visibility<'_>,
    scoring: &Scoring<'_>,
) -> Result<Tensor> {
    let tracked = first_tracked([Some(keys), Some(values)]);
    let keys = token_major("keys", keys)?;
    let values = token_major("values", values)?;
    let value_dim = values.dim(3)?;
    with_view("keys", &keys, |keys| {
        with_view("values", &values, |values| {
            let context = Context::tensors(keys, values);
            Call { context, value_dim, visibility, scoring: *scoring, tracked }.run(queries, bias)
        })
    })
}

/// All of a call that is not a tensor.
pub(crate) struct Call<'a> {
    pub(crate) context: Context<'a>,
    pub(crate) value_dim: usize,
    pub(crate) visibility: Visibility<'a>,
    pub(crate) scoring: Scoring<'a>,
    /// An input whose gradient a backward pass would want.
    pub(crate) tracked: Option<&'a Tensor>,
}

impl Call<'_> {
    pub(crate) fn run(self, queries: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let tracked = first_tracked([self.tracked, Some(queries), bias]);
        if let Some(bias) = bias {
            return with_view("bias", bias, |bias| {
                Call { scoring: self.scoring.bias(bias), tracked, ..self }.run(queries, None)
            });
        }
        let queries = token_major("queries", queries)?;
        let shape = [&queries.dims()[..3], &[self.value_dim]].concat();
        let result = with_view("queries", &queries, |view| {
            filled(queries.dtype(), &shape, |out| {
                tilewise_flash_core::attention(
                    view,
                    self.context,
                    out,
                    self.visibility,
                    &self.scoring,
                )
                .into_candle()
            })
        })?;
        refusing_backward(result, tracked)?.transpose(1, 2)
    }
}
