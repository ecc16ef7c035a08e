//! Whole graphs, against the CPU crates.

use tilewise_flash_core::{Context, Scoring, Visibility, attention};
use tilewise_ipu_sim::*;
use tilewise_kv_pack::ipu::ShiftCache;
use tilewise_testkit::{Number, assert_close, on_threads, random};

fn attend(
    shape @ [batch, tokens, heads, dim]: [usize; 4],
    tiles: usize,
) -> Result<(Vec<f16>, AttentionRun)> {
    let len = shape.iter().product();
    let data = [1, 2, 3].map(|seed| random::<f16>(seed, len));
    let [q, k, v] = data.each_ref().map(|data| View::new(data, &shape).unwrap());
    let mut got = vec![f16::NAN; len];
    let mut want = vec![f32::NAN; len];
    let run = Attention::new(
        AttentionShape::new(tokens, heads, dim).batch(batch),
        Target::mk2().tiles(tiles),
    )?
    .run(q, k, v, ViewMut::new(&mut got, &shape)?)?;
    attention(
        q,
        Context::tensors(k, v),
        ViewMut::new(&mut want, &shape)?,
        Visibility::all(),
        &Scoring::new(),
    )?;
    assert_close(&got, &want.into_iter().map(f64::from).collect::<Vec<_>>(), 1e-3);
    Ok((got, run))
}

#[test]
fn attention_matches_flash_core() -> Result<()> {
    for (shape, tiles) in [
        ([1, 1, 1, 1], 1472),
        ([2, 27, 3, 70], 20),
        ([1, 101, 2, 72], 7),
        ([1, 37, 5, 9], 2),
        ([1, 40, 1, 260], 3),
    ] {
        attend(shape, tiles)?;
    }
    Ok(())
}

#[test]
fn the_profile_does_not_depend_on_the_host() -> Result<()> {
    let [alone, shared] =
        [1, 7].map(|threads| on_threads(threads, || attend([1, 100, 2, 72], 16)).unwrap());
    assert_eq!((&alone.0, &alone.1.profile), (&shared.0, &shared.1.profile));
    insta::assert_snapshot!(format!(
        "{}\nattention: {}",
        alone.1.profile, alone.1.attention_cycles
    ));
    Ok(())
}

#[test]
fn a_problem_that_does_not_fit_names_the_tile() {
    insta::assert_snapshot!(
        Attention::new(AttentionShape::new(1024, 16, 72), Target::mk2().tiles(16)).unwrap_err()
    );
}

fn follows_the_host<T: Scalar + Number>(shape: ShiftShape, token_len: usize) -> Result<()> {
    let mut pipeline = CachePipeline::<T>::new(shape, Target::mk2().tiles(4))?;
    let mut host = ShiftCache::new(shape)?;
    assert_eq!(pipeline.step(1, &random(0, token_len)).unwrap_err().kind(), FaultKind::Undefined);
    for (seed, step) in (0..).zip((0..40).chain(0..5)) {
        let token = random(seed, token_len);
        assert_eq!(pipeline.step(step, &token)?.0, host.step(step, &token)?);
    }
    Ok(())
}

#[test]
fn types_cross_threads() {
    fn shareable<T: Send + Sync + std::fmt::Debug>() {}
    shareable::<(
        Graph,
        Simulator,
        Program,
        Profile,
        Fault,
        Attention,
        CachePipeline<f16>,
        Tensor<f32>,
        ShiftCache<u8>,
    )>();
}

#[test]
fn the_cache_pipeline_matches_the_shift_cache() -> Result<()> {
    for axis in [SequenceAxis::Rows, SequenceAxis::Last] {
        for (heads, max_len, dim, slots) in [(3, 11, 5, 3), (1, 3, 2, 1), (6, 8, 4, 2)] {
            let shape = ShiftShape::new(heads, max_len, dim).slots(slots).axis(axis);
            follows_the_host::<f16>(shape, heads * dim)?;
            follows_the_host::<u8>(shape, heads * dim)?;
        }
    }
    Ok(())
}
