use anyhow::Result;
use protocol::{Call, Variants, Workload};
use tilewise_recurrent::{
    CausalConv, LinearAttention, State, Team, Tokens, View, ViewMut, with_executor,
};
use tilewise_strided::Buffer;

/// The values in memory that starts on a cache line, as the peers' tensors do.
fn aligned(values: &[f32]) -> Result<Buffer> {
    let mut buffer = Buffer::zeroed(size_of_val(values))?;
    buffer.as_mut_slice().copy_from_slice(values);
    Ok(buffer)
}

pub fn attention(workload: &Workload) -> Result<Variants> {
    let [sequences, tokens, key_heads, heads, key_dim, value_dim] = workload.dims()?;
    let [q, k, v, g, factors] =
        ["q", "k", "v", "g", "factors"].map(|name| aligned(&workload.input(name)?));
    let (q, k, v, g, factors) = (q?, k?, v?, g?, factors?);
    let initial = workload.input("state")?;
    let mut states = workload.rotation(|_| aligned(&initial))?;
    let (lens, rows, is_delta_rule) =
        (vec![tokens; sequences], sequences * tokens, workload.op == "delta");
    let (mut out, team) = (Buffer::zeroed(v.size())?, Team::new(workload.threads)?);
    let call: Call = Box::new(move |copy, answer| {
        let [q, k] =
            [&q, &k].map(|all| View::new(all.as_slice::<f32>(), &[rows, key_heads, key_dim]));
        let [g, factors] =
            [&g, &factors].map(|all| View::new(all.as_slice::<f32>(), &[rows, heads]));
        let shape = [rows, heads, value_dim];
        let inputs = Tokens::new(q?, k?, View::new(v.as_slice::<f32>(), &shape)?, g?);
        let (rule, inputs) = match is_delta_rule {
            true => (LinearAttention::new().tiled_heads(), inputs.beta(factors?)),
            false => (LinearAttention::new().scale(1.0), inputs.step_size(factors?)),
        };
        let state =
            ViewMut::new(states[copy].as_mut_slice(), &[sequences, heads, key_dim, value_dim])?;
        let view = ViewMut::new(out.as_mut_slice::<f32>(), &shape)?;
        with_executor(&team, || rule.run(inputs, State::batch(state, &lens), view))?;
        Ok(answer.then(|| out.as_slice().to_vec()))
    });
    Ok(vec![("default", call)])
}

pub fn convolution(workload: &Workload) -> Result<Variants> {
    let [tokens, channels, taps] = workload.dims()?;
    let (x, weight) = (aligned(&workload.input("x")?)?, workload.input("weight")?);
    let (mut state, mut out) = (vec![0.0; (taps - 1) * channels], Buffer::zeroed(x.size())?);
    let call: Call = Box::new(move |_, answer| {
        CausalConv::new(View::new(&weight, &[channels, taps])?).run(
            View::new(x.as_slice::<f32>(), &[tokens, channels])?,
            ViewMut::new(&mut state, &[taps - 1, channels])?,
            ViewMut::new(out.as_mut_slice::<f32>(), &[tokens, channels])?,
        )?;
        Ok(answer.then(|| out.as_slice().to_vec()))
    });
    Ok(vec![("default", call)])
}
