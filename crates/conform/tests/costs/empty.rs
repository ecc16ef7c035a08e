//! Calls whose output is empty, beside an axis that no loop could get through.

use tilewise_flash_core::{
    CacheConfig, Context, Heads, KvCache, Plan, Scoring, Segment, Visibility, attention, merge,
};
use tilewise_primitives::*;
use tilewise_reduce::Reduction;
use tilewise_testkit::ones;

use crate::alone;

const VAST: usize = 1 << 40;

fn nothing<T>(shape: &[usize]) -> ViewMut<'static, T> {
    ViewMut::new(&mut [], shape).unwrap()
}

fn floats(shape: &[usize]) -> ViewMut<'static, f32> {
    nothing(shape)
}

#[test]
fn attention_returns_at_once_and_still_checks() -> Result<()> {
    let _alone = alone();
    let plain = Scoring::new();
    for [sequences, tokens, heads, keys, value_dim] in [
        [VAST, 0, 1, 1, 1],
        [1, VAST, 0, 1, 1],
        [1, 1, 1, VAST, 0],
        [1, VAST, 1, 1, 0],
        [0, 1, VAST, 1, 1],
    ] {
        let queries = ones(&[sequences, tokens, heads, 4]);
        let [keys, values] = [4, value_dim].map(|dim| ones(&[sequences, keys, 1, dim]));
        let run = |value_dim, scoring| {
            let out = floats(&[sequences, tokens, heads, value_dim]);
            attention(queries, Context::tensors(keys, values), out, Visibility::all(), &scoring)
        };
        run(value_dim, plain)?;
        assert!(run(value_dim, plain.scale(f32::NAN)).is_err());
        assert!(value_dim == 0 || run(2, plain).is_err());
    }
    let segment = Segment::new(1, VAST, Visibility::all());
    let context = Context::tensors(ones(&[VAST, 1, 4]), ones(&[VAST, 1, 0]));
    let mut plan = Plan::new(Heads::new(1, 1, 4).value_dim(0), &[segment])?;
    plan.run(ones(&[1, 1, 4]), context, floats(&[1, 1, 0]), &plain)?;
    merge(&[], None, floats(&[VAST, 1, 0]))?;

    let mut cache = KvCache::new(CacheConfig::new(1, VAST, 0))?;
    let id = cache.create()?;
    let shape = [1, VAST, 0];
    cache.append(id, 0, ones(&shape), ones(&shape))?;
    cache.export(id, 0, 0, floats(&shape), floats(&shape))
}

#[test]
fn primitives_return_at_once() -> Result<()> {
    let _alone = alone();
    let shorts = |shape: &[usize]| View::new(&[1_i16], &[])?.broadcast(shape);
    for [m, n, k] in [[VAST, 0, 1], [0, VAST, 1], [0, 1, VAST], [1, 0, VAST]] {
        Gemm::new().run(ones(&[m, k]), ones(&[k, n]), floats(&[m, n]))?;
        IntegerGemm::new().run(shorts(&[m, k])?, shorts(&[k, n])?, nothing(&[m, n]))?;
    }
    for shape in [[VAST, 0], [0, VAST]] {
        copy(ones(&shape), floats(&shape))?;
        fill(floats(&shape), 1.0);
        gated(Function::Relu, ones(&shape), ones(&shape), floats(&shape))?;
        Softmax::new().run(ones(&shape), floats(&shape))?;
        PackedMatrix::new(shorts(&shape)?)?;
    }
    Norm::rms::<f32>(&[], 0.0).run(ones(&[VAST, 0]), floats(&[VAST, 0]))?;
    Rotary::new(2, 1e4)?.run_in_place(floats(&[0, VAST, 2]), &[])?;
    quantize_rows(ones(&[0, VAST]), nothing(&[0, VAST]), &mut [])?;
    PackedMatrix::quantized(ones(&[VAST, 0]))?.gather_columns(&[], floats(&[0, VAST]))?;
    top_k_rows(ones(&[VAST, 1]), &mut [], floats(&[VAST, 0]))?;
    Routing::new().assign(&[], VAST, VAST)?;
    Routing::new().scatter_add(ones(&[0, VAST]), &[], floats(&[0, VAST]))?;
    RoundedRows::new().round(ones(&[VAST, 0]))?;
    Reduction::over(&[0]).sum(ones(&[VAST, 0]), floats(&[0]))?;
    Reduction::over(&[1]).argmax(ones(&[0, VAST]), nothing(&[0]))?;
    Reduction::over(&[1]).max(ones(&[VAST, 2, 0]), floats(&[VAST, 0]))
}
