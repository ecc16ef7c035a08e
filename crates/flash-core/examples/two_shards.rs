//! Spreads one causal context over two shards, as over two sockets or machines, and merges them.

use std::ops::Range;

use tilewise_flash_core::{
    Context, Output, Partial, Result, Scoring, View, ViewMut, Visibility, attention, merge,
};

const QUERIES: usize = 4;
const KEYS: usize = 1000;
const HEADS: usize = 2;
const DIM: usize = 32;
const SHAPE: [usize; 3] = [QUERIES, HEADS, DIM];

fn main() -> Result<()> {
    let data: Vec<f32> = (0..KEYS * HEADS * DIM).map(|i| (i as f32 * 0.37).sin()).collect();
    let context = View::new(&data, &[KEYS, HEADS, DIM])?;
    let queries = context.narrowed(0, 0..QUERIES)?;
    let sinks = [0.5, -1.0];

    let attend = |keys: Range<usize>, scoring: Scoring<'_>| -> Result<(Vec<f32>, Vec<f32>)> {
        // A shard counts positions from its own first key.
        let visibility =
            Visibility::causal().query_start((KEYS - QUERIES) as i64 - keys.start as i64);
        let shard = context.narrowed(0, keys)?;
        let mut values = vec![0.0; QUERIES * HEADS * DIM];
        let mut log_sum_exp = vec![0.0; QUERIES * HEADS];
        let out = Output::new(ViewMut::new(&mut values, &SHAPE)?)
            .log_sum_exp(ViewMut::new(&mut log_sum_exp, &SHAPE[..2])?);
        attention(queries, Context::tensors(shard, shard), out, visibility, &scoring)?;
        Ok((values, log_sum_exp))
    };

    // The shards run without the sinks; the merge counts them once.
    let shards = [attend(0..600, Scoring::new())?, attend(600..KEYS, Scoring::new())?];
    let mut partials = Vec::new();
    for (values, log_sum_exp) in &shards {
        partials
            .push(Partial::new(View::new(values, &SHAPE)?, View::new(log_sum_exp, &SHAPE[..2])?));
    }
    let mut merged = vec![0.0_f32; QUERIES * HEADS * DIM];
    merge(&partials, Some(&sinks), ViewMut::new(&mut merged, &SHAPE)?)?;

    let (whole, _) = attend(0..KEYS, Scoring::new().sinks(&sinks))?;
    let difference = merged.iter().zip(whole).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
    println!("largest difference from one call: {difference:e}");
    assert!(difference < 1e-5);
    Ok(())
}

#[test]
fn the_shards_agree_with_one_call() {
    main().unwrap();
}
