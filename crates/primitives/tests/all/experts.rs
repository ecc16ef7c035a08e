use std::ops::Range;

use proptest::prelude::*;
use tilewise_primitives::*;
use tilewise_testkit::{
    Guarded, Rng, Tensor, assert_close, assert_same_bits, config, edge_len, random,
    same_on_any_threads,
};

use crate::blocks::random_blocks;

/// The number of kinds of weights that are not blocks.
const ELEMENT_KINDS: usize = 4;

/// Packs any range of the same random columns.
type Packer = Box<dyn Fn(Range<usize>) -> PackedMatrix + Sync>;

/// Weights of one kind, their depth, and the roundings that they take.
fn weights(kind: usize, k: usize, width: usize, seed: u64) -> (Packer, usize, Vec<Rounding>) {
    fn of<T: Float + tilewise_testkit::Number>(
        pack: fn(View<'_, T>) -> Result<PackedMatrix>,
        values: Vec<T>,
        [width, k]: [usize; 2],
    ) -> Packer {
        Box::new(move |columns| {
            let rows = View::new(&values, &[width, k]).unwrap().narrowed(0, columns).unwrap();
            pack(rows.transposed()).unwrap()
        })
    }
    let shape = [width, k];
    let mut roundings = vec![Rounding::None, Rounding::Bf16];
    let packer = match kind {
        0 => of(PackedMatrix::new, random::<f32>(seed, width * k), shape),
        1 => of(PackedMatrix::new, random::<f16>(seed, width * k), shape),
        2 => of(PackedMatrix::new, random::<bf16>(seed, width * k), shape),
        3 => {
            roundings.push(Rounding::I16);
            of(PackedMatrix::quantized, random::<f32>(seed, width * k), shape)
        }
        _ => {
            let format = BlockFormat::ALL[kind - ELEMENT_KINDS];
            let k = k.next_multiple_of(format.block_len());
            let row = format.size_bytes(k).unwrap();
            let blocks = random_blocks(&mut Rng::with_seed(seed), format, width * k);
            let packer = Box::new(move |columns: Range<usize>| {
                let blocks = &blocks[columns.start * row..columns.end * row];
                PackedMatrix::from_blocks(format, blocks, [k, columns.len()]).unwrap()
            });
            let mut roundings = vec![Rounding::None, Rounding::Bf16, Rounding::I8];
            roundings.extend((format.block_len() == 256).then_some(Rounding::I8Per256));
            return (packer, k, roundings);
        }
    };
    (packer, k, roundings)
}

fn check_products(
    kind: usize,
    [tokens, choices, experts, n, k]: [usize; 5],
    seed: u64,
) -> Result<()> {
    let rng = &mut Rng::with_seed(seed);
    let (pack, k, roundings) = weights(kind, k, experts * n, seed);
    let all = pack(0..experts * n);
    let alone = Vec::from_iter((0..experts).map(|expert| pack(expert * n..(expert + 1) * n)));
    let mut ids = Vec::from_iter((0..tokens * choices).map(|_| rng.u32(..experts as u32)));
    let mut routing = Routing::new();
    routing.assign(&ids, choices, experts)?;
    ids.sort_unstable();
    let slots = ids.len();
    let a = Tensor::<f32>::random(rng, &[tokens, k]);
    let rows = a.to_vec();
    let gathered =
        Vec::from_iter(routing.sources().iter().flat_map(|&t| &rows[t * k..][..k]).copied());
    let bias = random::<f32>(seed, experts * n);
    let before = random::<f32>(seed + 1, slots * n);
    let residual = random::<f32>(seed + 2, n);

    for rounding in roundings {
        let gemm = Gemm::new().rounding(rounding).beta(0.5).residual(View::new(&residual, &[n])?);
        let mut want = before.clone();
        for (slot, expert) in ids.iter().map(|&id| id as usize).enumerate() {
            let row = View::new(&gathered[slot * k..][..k], &[1, k])?;
            let out = ViewMut::new(&mut want[slot * n..][..n], &[1, n])?;
            gemm.bias(&bias[expert * n..][..n]).run(row, &alone[expert], out)?;
        }
        let gemm = gemm.bias(&bias);
        let routed = same_on_any_threads(|| {
            let mut c = Guarded::new(&before);
            let out = ViewMut::new(&mut c, &[slots, n]).unwrap();
            gemm.run_routed(a.view(), &routing, &all, out).unwrap();
            c.to_vec()
        });
        assert_same_bits(&routed, &want);
        let mut c = Guarded::new(&before);
        let out = ViewMut::new(&mut c, &[slots, n])?;
        gemm.run_grouped(View::new(&gathered, &[slots, k])?, &routing, &all, out)?;
        assert_same_bits(&c, &want);
    }
    Ok(())
}

proptest! {
    #![proptest_config(config(120))]

    #[test]
    fn each_slot_has_the_bits_of_its_row_alone(
        kind in prop_oneof![0..ELEMENT_KINDS, ELEMENT_KINDS..ELEMENT_KINDS + 13], tokens in 0..20_usize,
        choices in 1..4_usize, experts in 1..6_usize, n in edge_len(), k in edge_len(), seed in 0..u64::MAX / 2,
    ) {
        check_products(kind, [tokens, choices, experts, n, k], seed)?;
    }

    #[test]
    fn each_token_gets_the_weighted_sum_of_its_slots(
        tokens in 0..40_usize, choices in 1..5_usize, experts in 1..9_u32, n in edge_len(), seed: u64,
    ) {
        let rng = &mut Rng::with_seed(seed);
        let ids = Vec::from_iter((0..tokens * choices).map(|_| rng.u32(..experts)));
        let mut routing = Routing::new();
        routing.assign(&ids, choices, experts as usize)?;
        let mut order = Vec::from_iter(0..ids.len());
        order.sort_by_key(|&choice| ids[choice]);
        prop_assert_eq!(routing.sources(), Vec::from_iter(order.iter().map(|choice| choice / choices)));

        let x = Tensor::<bf16>::random(rng, &[ids.len(), n]);
        let weights = random::<f32>(seed, ids.len());
        let mut out = Tensor::<f32>::random(rng, &[tokens, n]);
        let mut want = Vec::from_iter(out.to_vec().into_iter().map(f64::from));
        for (slot, choice) in order.into_iter().enumerate() {
            for column in 0..n {
                want[choice / choices * n + column] += f64::from(weights[choice]) * x.at(&[slot, column]);
            }
        }
        routing.scatter_add(x.view(), &weights, out.view_mut())?;
        assert_close(&out.to_vec(), &want, 1e-6);
    }

    #[test]
    fn each_row_has_its_own_top_k(rows in 0..9_usize, len in edge_len(), share in 0..=10_usize, seed: u64) {
        let rng = &mut Rng::with_seed(seed);
        let k = len * share * share / 100;
        let x = Tensor::<bf16>::random(rng, &[rows, len]);
        let mut ids = vec![u32::MAX; rows * k];
        let mut values = Tensor::<f32>::poisoned(rng, &[rows, k]);
        top_k_rows(x.view(), &mut ids, values.view_mut())?;
        for row in 0..rows {
            let mut order = Vec::from_iter(0..len);
            order.sort_by(|&a, &b| x.at(&[row, b]).partial_cmp(&x.at(&[row, a])).unwrap());
            for (place, &id) in order[..k].iter().enumerate() {
                prop_assert_eq!((ids[row * k + place] as usize, values.at(&[row, place])), (id, x.at(&[row, id])));
            }
        }
    }
}

#[test]
fn every_format_takes_experts_of_several_strips() -> Result<()> {
    (0..ELEMENT_KINDS + BlockFormat::ALL.len())
        .try_for_each(|kind| check_products(kind, [150, 2, 2, 80, 300], 1))
}

#[test]
fn misfits_are_named_before_anything_is_written() -> Result<()> {
    let ones = |shape: &[usize]| View::new(&[1.0_f32], &[]).unwrap().broadcast(shape).unwrap();
    let b = PackedMatrix::new(ones(&[4, 6]))?;
    let mut routing = Routing::new();
    routing.assign(&[0, 2, 1, 2], 2, 3)?;
    let mut c = [7.0_f32; 12];
    let routed = |gemm: Gemm<'_>, a, c: &mut [f32], shape: [usize; 2]| {
        let c = ViewMut::new(&mut c[..shape[0] * shape[1]], &shape)?;
        gemm.run_routed(ones(&[a, 4]), &routing, &b, c)
    };
    let errors = [
        routing.clone().assign(&[0, 3], 2, 3),
        routing.clone().assign(&[0, 1, 2], 2, 3),
        routing.clone().assign(&[], 0, 3),
        routing.clone().assign(&[0], 1, usize::MAX),
        routed(Gemm::new(), 4, &mut c, [4, 2]),
        routed(Gemm::new(), 2, &mut c, [2, 2]),
        routed(Gemm::new(), 2, &mut c, [4, 3]),
        routed(Gemm::new().bias(&[0.0_f32; 2]), 2, &mut c, [4, 2]),
        routed(Gemm::new().rounding(Rounding::I8), 2, &mut c, [4, 2]),
        Gemm::new().run_grouped(ones(&[2, 4]), &routing, &b, ViewMut::new(&mut c[..8], &[4, 2])?),
        routing.scatter_add(ones(&[4, 6]), &[1.0; 3], ViewMut::new(&mut c, &[2, 6])?),
        routing.scatter_add(ones(&[4, 3]), &[1.0; 4], ViewMut::new(&mut c, &[4, 3])?),
        top_k_rows(ones(&[2, 5]), &mut [0; 12], ViewMut::new(&mut c, &[2, 6])?),
        top_k_rows(ones(&[2, 9]), &mut [0; 11], ViewMut::new(&mut c, &[2, 6])?),
    ];
    assert_eq!(c, [7.0; 12]);
    insta::assert_snapshot!(errors.map(|result| result.unwrap_err().to_string()).join("\n"));
    Ok(())
}
