//! Both kernels against loops in `f64`, on the caller's state.

use proptest::prelude::*;
use proptest::sample::select;
use tilewise_recurrent::*;
use tilewise_testkit::{
    Guarded, Rng, Tensor, assert_close, assert_same_bits, config, random, same_on_any_threads,
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Delta,
    DeltaByChannel,
    Mamba,
    Plain,
}

struct Inputs {
    form: Form,
    is_tiled: bool,
    /// Tokens, key heads, heads, key_dim and value_dim.
    sizes: [usize; 5],
    q: Tensor<bf16>,
    k: Tensor<f32>,
    v: Tensor<f16>,
    g: Tensor<f32>,
    factors: Tensor<f32>,
}

impl Inputs {
    fn random(rng: &mut Rng, form: Form, sizes: [usize; 5]) -> Self {
        let [tokens, key_heads, heads, key_dim, value_dim] = sizes;
        let decays = &[tokens, heads, key_dim][..2 + usize::from(form == Form::DeltaByChannel)];
        Self {
            form,
            is_tiled: rng.bool(),
            sizes,
            q: Tensor::random(rng, &[tokens, key_heads, key_dim]),
            k: Tensor::random(rng, &[tokens, key_heads, key_dim]),
            v: Tensor::random(rng, &[tokens, heads, value_dim]),
            g: Tensor::poisoned(rng, decays).filled(|_| -rng.f32() * f32::from(rng.u8(..3))),
            factors: Tensor::poisoned(rng, &[tokens, heads]).filled(|_| rng.f32()),
        }
    }

    fn run(&self, some: std::ops::Range<usize>, state: State<'_>) -> Result<Vec<f32>> {
        let [_, _, heads, _, value_dim] = self.sizes;
        let tokens = Tokens::new(
            self.q.view().narrowed(0, some.clone())?,
            self.k.view().narrowed(0, some.clone())?,
            self.v.view().narrowed(0, some.clone())?,
            self.g.view().narrowed(0, some.clone())?,
        );
        let factors = self.factors.view().narrowed(0, some.clone())?;
        let tokens = match self.form {
            Form::Delta | Form::DeltaByChannel => tokens.beta(factors),
            Form::Mamba => tokens.step_size(factors),
            Form::Plain => tokens,
        };
        let rule = LinearAttention::new().normalize(1e-6).scale(0.7);
        let rule = if self.is_tiled { rule.tiled_heads() } else { rule };
        let mut out = Guarded::filled(f32::NAN, some.len() * heads * value_dim);
        rule.run(tokens, state, ViewMut::new(&mut out, &[some.len(), heads, value_dim])?)?;
        Ok(out.to_vec())
    }

    fn oracle(&self, state: &mut [f64]) -> Vec<f64> {
        let [tokens, key_heads, heads, key_dim, value_dim] = self.sizes;
        let unit = |row: Vec<f64>| {
            let length = (row.iter().map(|x| x * x).sum::<f64>() + 1e-6).sqrt();
            Vec::from_iter(row.iter().map(|x| x / length))
        };
        let mut out = Vec::new();
        for (t, h) in (0..tokens).flat_map(|t| (0..heads).map(move |h| (t, h))) {
            let of = if self.is_tiled { h % key_heads } else { h / (heads / key_heads) };
            let q = unit(Vec::from_iter((0..key_dim).map(|i| self.q.at(&[t, of, i]))));
            let k = unit(Vec::from_iter((0..key_dim).map(|i| self.k.at(&[t, of, i]))));
            for j in 0..value_dim {
                let at = |i: usize| (h * key_dim + i) * value_dim + j;
                (0..key_dim).for_each(|i| {
                    state[at(i)] *= self.g.at(&[t, h, i][..self.g.view().shape().len()]).exp()
                });
                let (v, factor) = (self.v.at(&[t, h, j]), self.factors.at(&[t, h]));
                let d = match self.form {
                    Form::Plain => v,
                    Form::Mamba => factor * v,
                    _ => factor * (v - (0..key_dim).map(|i| state[at(i)] * k[i]).sum::<f64>()),
                };
                (0..key_dim).for_each(|i| state[at(i)] += k[i] * d);
                out.push(0.7 * (0..key_dim).map(|i| state[at(i)] * q[i]).sum::<f64>());
            }
        }
        out
    }
}

const FORMS: &[Form] = &[Form::Delta, Form::DeltaByChannel, Form::Mamba, Form::Plain];
const DIMS: &[usize] = &[0, 1, 7, 16, 32, 33, 70];

proptest! {
    #![proptest_config(config(60))]

    #[test]
    fn attention_is_right_in_any_layout_and_any_chunks(
        form in select(FORMS), tokens in 0..70_usize, key_heads in 1..3_usize, group in 1..3_usize,
        key_dim in select(DIMS), value_dim in select(DIMS), seed: u64,
    ) {
        let rng = &mut Rng::with_seed(seed);
        let inputs = Inputs::random(rng, form, [tokens, key_heads, key_heads * group, key_dim, value_dim]);
        let shape = [key_heads * group, key_dim, value_dim];
        let mut strided = Tensor::<f32>::random(rng, &shape);
        let mut want = Vec::from_iter(strided.to_vec().into_iter().map(f64::from));
        let want_out = inputs.oracle(&mut want);

        let mut state = Guarded::filled(f32::NAN, want.len());
        let fresh = State::from(ViewMut::new(&mut state, &shape)?).starting_from(strided.view());
        let out = inputs.run(0..tokens, fresh)?;
        assert_close(&out, &want_out, 2e-5);
        assert_close(&state, &want, 2e-5);

        let cut = rng.usize(..=tokens);
        let chunks = std::iter::once(0..cut).chain((cut..tokens).map(|token| token..token + 1));
        let chunked = Vec::from_iter(chunks.flat_map(|some| inputs.run(some, strided.view_mut().into()).unwrap()));
        assert_same_bits(&chunked, &out);
        assert_same_bits(&strided.to_vec(), &state);
    }

    #[test]
    fn the_convolution_is_right_in_any_layout_and_any_chunks(
        tokens in 0..40_usize, channels in select(&[0, 1, 19, 64, 530][..]), taps in 1..6_usize, swish: bool, seed: u64,
    ) {
        let rng = &mut Rng::with_seed(seed);
        let (x, weight) = (Tensor::<f16>::random(rng, &[tokens, channels]), Tensor::<bf16>::random(rng, &[channels, taps]));
        let (mut state, bias) = (Tensor::<f32>::random(rng, &[taps - 1, channels]), random::<f32>(seed, channels));
        let input = |t: usize, c: usize| if t + 1 < taps { state.at(&[t, c]) } else { x.at(&[t + 1 - taps, c]) };
        let want = Vec::from_iter((0..tokens * channels).map(|i| {
            let (t, c) = (i / channels, i % channels);
            let sum = f64::from(bias[c]) + (0..taps).map(|j| weight.at(&[c, j]) * input(t + j, c)).sum::<f64>();
            if swish { sum / (1.0 + (-sum).exp()) } else { sum }
        }));
        let want_state = Vec::from_iter((0..(taps - 1) * channels).map(|i| input(tokens + i / channels, i % channels)));

        let conv = CausalConv::new(weight.view()).bias(&bias);
        let conv = if swish { conv.swish() } else { conv };
        let (mut whole, mut after) = (Guarded::filled(f32::NAN, want.len()), vec![f32::NAN; want_state.len()]);
        let fresh = State::from(ViewMut::new(&mut after, &[taps - 1, channels])?).starting_from(state.view());
        conv.run(x.view(), fresh, ViewMut::new(&mut whole, &[tokens, channels])?)?;
        assert_close(&whole, &want, 2e-6);
        assert_close(&after, &want_state, 0.0);

        let (mut chunked, cut) = (Tensor::<f32>::poisoned(rng, &[tokens, channels]), rng.usize(..=tokens));
        for some in [0..cut, cut..tokens] {
            conv.run(x.view().narrowed(0, some.clone())?, state.view_mut(), chunked.view_mut().narrowed(0, some)?)?;
        }
        assert_same_bits(&chunked.to_vec(), &whole);
        assert_same_bits(&state.to_vec(), &after);
    }
}

#[test]
fn a_batch_in_a_pool_has_the_bits_of_each_sequence_alone_on_any_threads() {
    let inputs = Inputs::random(&mut Rng::with_seed(1), Form::Delta, [45, 1, 2, 40, 100]);
    let (shape, len) = ([4, 2, 40, 100], 2 * 40 * 100);
    let (initial, lens, slots) = (random::<f32>(2, 4 * len), [40, 0, 5], [3, 1, 0]);
    let got = same_on_any_threads(|| {
        let mut pool = initial.clone();
        let batch = State::batch(ViewMut::new(&mut pool, &shape).unwrap(), &lens).slots(&slots);
        [inputs.run(0..45, batch).unwrap(), pool].concat()
    });
    let mut pool = initial.clone();
    let alone = [(0..40, 3), (40..45, 0)].map(|(some, slot)| {
        inputs
            .run(some, ViewMut::new(&mut pool[slot * len..][..len], &shape[1..]).unwrap().into())
            .unwrap()
    });
    assert_same_bits(&got, &[alone.concat(), pool].concat());
}

#[test]
fn a_decaying_state_never_becomes_subnormal_and_a_resting_one_stays() -> Result<()> {
    let (keys, zero) = (random::<f32>(1, 8), View::new(&[0.0_f32], &[1, 1, 1])?);
    let keys = View::new(&keys, &[1, 1, 8])?;
    let mut state = [1.0, -1.0, 0.0].repeat(8);
    let step = |state: &mut [f32], log_decay: f32| {
        let (scalars, mut out) = ([log_decay, 0.0], [f32::NAN; 3]);
        let [g, beta] = [0, 1].map(|index| View::new(&scalars[index..][..1], &[1, 1]));
        let tokens = Tokens::new(keys, keys, zero.broadcast(&[1, 1, 3])?, g?).beta(beta?);
        LinearAttention::new().run(
            tokens,
            ViewMut::new(state, &[1, 8, 3])?,
            ViewMut::new(&mut out, &[1, 1, 3])?,
        )?;
        assert!(state.iter().chain(&out).all(|x| !x.is_subnormal()));
        Ok(())
    };
    step(&mut state, 0.0)?;
    assert_eq!(state, [1.0, -1.0, 0.0].repeat(8));
    (0..400).try_for_each(|_| step(&mut state, -0.5))?;
    assert!(state.iter().all(|x| x.abs() < 1e-29));
    step(&mut state, -90.0)
}

#[test]
fn bad_arguments_are_named_and_nothing_is_written() -> Result<()> {
    let inputs = Inputs::random(&mut Rng::with_seed(1), Form::Delta, [3, 1, 2, 4, 5]);
    let mut pool = vec![7.0; 80];
    let mut refusal = |shape: &[usize], lens: &[usize], slots: Option<&[usize]>| {
        let batch = State::batch(ViewMut::new(&mut pool, shape).unwrap(), lens);
        let state = if let Some(slots) = slots { batch.slots(slots) } else { batch };
        inputs.run(0..3, state).unwrap_err().to_string()
    };
    let shape = &[2, 2, 4, 5];
    assert_eq!(
        refusal(&[2, 2, 5, 4], &[1, 2], None),
        "a sequence's state has shape [2, 5, 4], but [2, 4, 5] is expected"
    );
    assert_eq!(
        refusal(shape, &[1, usize::MAX], None),
        format!("the sequences have {} tokens in all, but the inputs have 3", usize::MAX)
    );
    assert_eq!(refusal(shape, &[3], None), "lens has 1 elements, but 2 are expected");
    assert_eq!(refusal(shape, &[3], Some(&[2])), "slots has 2, but there are 2 states");
    assert_eq!(refusal(shape, &[1, 2], Some(&[1, 1])), "slots has 1 twice");
    assert_eq!(pool, [7.0; 80]);

    let ones = |shape: &[usize]| View::new(&[1.0_f32], &[1])?.broadcast(shape);
    let mut refusal = |tokens: Tokens<'_>, rule: LinearAttention| {
        let (state, out) = pool.split_at_mut(6);
        rule.run(tokens, ViewMut::new(state, &[3, 2, 1])?, ViewMut::new(&mut out[..3], &[1, 3, 1])?)
            .map(|()| panic!("it ran"))
    };
    let (keys, values, decays) = (ones(&[1, 1, 2])?, ones(&[1, 3, 1])?, ones(&[1, 3])?);
    let (good, rule) = (Tokens::new(keys, keys, values, decays), LinearAttention::new());
    for (tokens, rule, cause) in [
        (Tokens::new(keys, decays, values, decays), rule, "keys has 2 axes"),
        (
            Tokens::new(ones(&[1, 2, 2])?, ones(&[1, 2, 2])?, values, decays),
            rule,
            "3 heads, which 2 key heads do not divide",
        ),
        (
            Tokens::new(keys, keys, values, values),
            rule,
            "log_decay has shape [1, 3, 1], but [1, 3, 2]",
        ),
        (good.step_size(values), rule, "dt has shape [1, 3, 1]"),
        (good, rule.scale(f32::NAN), "scale is NaN"),
        (good, rule.normalize(-1.0), "epsilon is -1"),
    ] {
        let message = refusal(tokens, rule).err().map(|error: Error| error.to_string());
        assert!(message.as_ref().is_some_and(|message| message.contains(cause)), "{message:?}");
    }
    assert_eq!(pool, [7.0; 80]);
    Ok(())
}
