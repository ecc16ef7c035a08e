//! Cases for linear attention and the causal convolution.

use std::ops::Range;

use anyhow::{Result, ensure};
use tilewise_recurrent::{CausalConv, LinearAttention, State, Tokens, View, ViewMut};

use crate::case::{Case, widen};

/// A tensor whose first axis is tokens, laid twice end to end.
struct Doubled {
    values: Vec<f32>,
    shape: Vec<usize>,
}

impl Doubled {
    fn of(case: &Case, name: &str) -> Result<Self> {
        let tensor = case.tensor(name)?;
        let mut shape = tensor.shape.clone();
        shape[0] *= 2;
        Ok(Self { values: tensor.floats()?.repeat(2), shape })
    }

    fn tokens(&self, tokens: &Range<usize>) -> Result<View<'_, f32>> {
        Ok(View::new(&self.values, &self.shape)?.narrowed(0, tokens.clone())?)
    }
}

type Kernel<'a> = &'a dyn Fn(Range<usize>, State<'_>, ViewMut<'_, f32>) -> Result<()>;

/// Runs a case whole, token by token, and in a batch behind a sequence of half its length.
fn in_three_ways(
    case: &Case,
    out_shape: &[usize],
    state_shape: &[usize],
    kernel: Kernel<'_>,
) -> Result<Vec<Vec<f64>>> {
    let (tokens, row) = (out_shape[0], out_shape[1..].iter().product::<usize>());
    let zeros = vec![0.0; state_shape.iter().product()];
    let initial =
        case.optional_tensor("state").map_or(Ok(zeros.clone()), |state| state.floats())?;
    let run = |tokens: Range<usize>, state: State<'_>| {
        let mut out = vec![f32::NAN; tokens.len() * row];
        kernel(
            tokens.clone(),
            state,
            ViewMut::new(&mut out, &[&[tokens.len()], &out_shape[1..]].concat())?,
        )?;
        anyhow::Ok(out)
    };

    let mut state = initial.clone();
    let out = run(0..tokens, ViewMut::new(&mut state, state_shape)?.into())?;
    let check = |way: &str, other_out: &[f32], other_state: &[f32]| {
        let bits = |parts: [&[f32]; 2]| {
            Vec::from_iter(parts.concat().iter().map(|x| if x.is_nan() { !0 } else { x.to_bits() }))
        };
        ensure!(bits([other_out, other_state]) == bits([&out, &state]), "the bits differ {way}");
        Ok(())
    };

    let (mut stepped_out, mut stepped) = (Vec::new(), initial.clone());
    for token in 0..tokens {
        stepped_out.extend(run(token..token + 1, ViewMut::new(&mut stepped, state_shape)?.into())?);
    }
    check("token by token", &stepped_out, &stepped)?;

    let (mut states, lens) = ([zeros, initial].concat(), [tokens / 2, tokens]);
    let batch = State::batch(ViewMut::new(&mut states, &[&[2], state_shape].concat())?, &lens);
    let batch_out = run(tokens - lens[0]..2 * tokens, batch)?;
    check("in a batch", &batch_out[lens[0] * row..], &states[state.len()..])?;
    Ok(vec![widen(out), widen(state)])
}

pub(crate) fn linear_attention(case: &Case) -> Result<()> {
    let [q, k, v, g] = ["q", "k", "v", "g"].map(|name| Doubled::of(case, name));
    let (q, k, v, g) = (q?, k?, v?, g?);
    let beta = case.optional_tensor("beta").map(|_| Doubled::of(case, "beta")).transpose()?;
    let rule = LinearAttention::new().scale(case.param("scale")?);
    let rule = if case.param("normalize")? { rule.normalize(1e-6) } else { rule };
    let state_shape = [v.shape[1], k.shape[2], v.shape[2]];
    case.judge(in_three_ways(case, &case.tensor("v")?.shape, &state_shape, &|some, state, out| {
        let tokens =
            Tokens::new(q.tokens(&some)?, k.tokens(&some)?, v.tokens(&some)?, g.tokens(&some)?);
        let beta = beta.as_ref().map(|beta| beta.tokens(&some)).transpose()?;
        Ok(rule.run(beta.map_or(tokens, |beta| tokens.beta(beta)), state, out)?)
    }))
}

pub(crate) fn causal_conv(case: &Case) -> Result<()> {
    let (x, weight) = (Doubled::of(case, "x")?, case.tensor("weight")?);
    let (taps, bias) =
        (weight.floats()?, case.optional_tensor("bias").map(|bias| bias.floats()).transpose()?);
    let conv = CausalConv::new(View::new(&taps, &weight.shape)?);
    let conv = bias.as_ref().map_or(conv, |bias| conv.bias(bias));
    let conv = if case.param("swish")? { conv.swish() } else { conv };
    let state_shape = [weight.shape[1].saturating_sub(1), weight.shape[0]];
    case.judge(in_three_ways(case, &case.tensor("x")?.shape, &state_shape, &|some, state, out| {
        Ok(conv.run(x.tokens(&some)?, state, out)?)
    }))
}
