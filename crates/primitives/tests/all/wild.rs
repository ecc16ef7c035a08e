//! Arbitrary shapes, strides and indices: an error that writes nothing, or the right answer.
//!
//! An input of ones has a known answer whatever its layout.

use proptest::collection::vec;
use proptest::prelude::*;
use tilewise_primitives::*;
use tilewise_testkit::{
    Guarded, Number, WildLayout, assert_successes, config, tally, wild_layout, wild_size,
};

const UNTOUCHED: f64 = 77.0;

/// Calls `call` on an output with this layout, if there can be one.
#[track_caller]
fn check<T: Number>(
    layout: &WildLayout,
    allowed: impl Fn(f64) -> bool,
    call: impl FnOnce(ViewMut<'_, T>) -> Result<()>,
) {
    layout.check_output(T::from_f64(UNTOUCHED), |y| allowed(y.to_f64()), call);
}

#[track_caller]
fn check_slice(
    len: usize,
    allowed: impl Fn(f32) -> bool,
    call: impl FnOnce(&mut [f32]) -> Result<()>,
) {
    let mut out = Guarded::new(&vec![2.0; len]);
    let accepted = tally(call(&mut out).is_ok());
    assert!(out.iter().all(|&y| if accepted { allowed(y) } else { y == 2.0 }), "{:?}", &*out);
}

fn ids(list: &[usize]) -> Vec<u32> {
    list.iter().map(|&id| id as u32).collect()
}

/// One for each index of an axis if they should `fit` it, and otherwise `len` of them.
fn ones_that_fit(fit: bool, extent: Option<&usize>, len: usize) -> Vec<f32> {
    vec![1.0; extent.filter(|&&extent| fit && extent < 100).map_or(len, |&extent| extent)]
}

fn wild_float() -> impl Strategy<Value = f32> {
    prop_oneof![3 => 0.0..1.0_f32, 1 => prop::num::f32::ANY]
}

proptest! {
    #![proptest_config(config(2000))]

    fn views(x in wild_layout(0..4), other in wild_layout(0..4), out in wild_layout(0..4), same: bool, list in vec(wild_size(), 0..3), len in 0..5_usize) {
        let (other, out) = if same { (other.reshaped(&x.shape), out.reshaped(&x.shape)) } else { (other, out) };
        let ones = WildLayout::memory(1.0_f32);
        let [weights, bias] = [len, list.len()].map(|len| ones_that_fit(same, x.shape.last(), len));
        let one = |y| y == 1.0;
        let (Ok(x), Ok(other)) = (x.view(&ones), other.view(&ones)) else { return Ok(()) };
        check(&out, one, |out| copy(x, out));
        check(&out, one, |out| transpose(x, &list, out));
        check(&out, one, |out| { fill(out, 1_i16); Ok(()) });
        let per_item = |inner: &[usize]| if same { out.reshaped(&[&[list.len()], inner].concat()) } else { out.clone() };
        check::<f16>(&per_item(x.shape().get(1..).unwrap_or(&[])), one, |out| gather_rows(x, &ids(&list), out));
        check::<f32>(&out, one, |out| gated(Function::Relu, x, other, out));
        check::<bf16>(&out, one, |out| Norm::rms(&weights, 0.0).run(x, out));
        check::<f32>(&out, one, |out| Norm::layer(&weights, 1.0).bias(&bias).run_in_place(out));
        check::<f32>(&out, |y| (0.0..=1.0).contains(&y), |out| Softmax::new().lengths(&list).run(x, out));
        check::<f16>(&out, |y| y <= 0.0, |out| Softmax::new().log().run_in_place(out));
        check::<f32>(&per_item(&[2, 2 * len + 1]), |y| y.abs() < 1.5 * UNTOUCHED, |out| Rotary::new(2 * len, 1e4)?.run_in_place(out, &list));
        check(&out, |y| y == 127.0, |out| quantize_rows(x, out, &mut vec![0.0; len]));
        per_item(&[2, len]).check_output(usize::MAX - 1, |seen| list.iter().any(|&length| seen <= length), |out| length_mask(&list, list.last().copied(), out));
    }

    fn products(a in wild_layout(1..4), b in wild_layout(1..4), c in wild_layout(1..4), fit: bool, list in vec(wild_size(), 0..3)) {
        let k = *a.shape.last().unwrap();
        let n = *b.shape.last().unwrap();
        let (b, c) = if fit { (b.reshaped(&[k, n]), c.reshaped(&[&a.shape[..a.shape.len() - 1], &[n]].concat())) } else { (b, c) };
        let floats = WildLayout::memory(1.0_f32);
        let bytes = WildLayout::memory(1_i8);
        let sum = k as f64;
        let (Ok(x), Ok(w), Ok(x8), Ok(w8)) = (a.view(&floats), b.view(&floats), a.view(&bytes), b.view(&bytes)) else { return Ok(()) };
        // A valid product that is this deep would never end.
        if k > 100 || w.shape().iter().any(|&extent| extent > 100) {
            return Ok(());
        }
        let [bias, scales] = [&n, &a.shape[0]].map(|extent| ones_that_fit(fit, Some(extent), list.len()));
        let residual = if fit { c.view(&floats).unwrap_or(w) } else { w };
        check::<f32>(&c, |y| y == sum, |c| Gemm::new().run(x, w, c));
        check::<f16>(&c, |y| y == sum + 2.0, |c| Gemm::new().bias(&bias).residual(residual).run(x, &PackedMatrix::new(w)?, c));
        check::<f32>(&c, |y| (y - sum).abs() < 1e-4, |c| Gemm::new().run_quantized(x8, &scales, &PackedMatrix::quantized(w)?, c));
        check::<f32>(&c, |y| (y - sum).abs() < 1e-4, |c| Gemm::new().rounding(Rounding::I16).run(x, &PackedMatrix::quantized(w)?, c));
        check(&c, |y| y == sum, |c| IntegerGemm::new().compensation(&vec![0; list.len()]).run(x8, w8, c));
        check(&c, |y| y == sum + UNTOUCHED, |c| IntegerGemm::new().beta(1.0).run(x8, &PackedMatrix::new(w8)?, c));
        let columns = if fit { c.reshaped(&[list.len(), k]) } else { c.clone() };
        check::<f32>(&columns, |y| y == 1.0, |c| PackedMatrix::quantized(w)?.gather_columns(&ids(&list), c));
        let mut shifts = vec![1; list.len()];
        let want = if tally(shift_compensation(w8, &mut shifts).is_ok()) { -128 * w8.shape()[0] as i32 } else { 1 };
        prop_assert!(shifts.iter().all(|&shift| shift == want));
    }

    fn blocks(layouts in [wild_layout(1..4), wild_layout(1..4)], sizes in [wild_size(), wild_size()], fit: bool, list in vec(wild_size(), 0..3)) {
        let [mut a, mut c] = layouts;
        let [mut k, n] = sizes;
        let mut columns = c.clone();
        if fit {
            k = k % 3 * 32;
            let leading = a.shape[..a.shape.len() - 1].to_vec();
            a = a.reshaped(&[&leading[..], &[k]].concat());
            c = c.reshaped(&[&leading[..], &[n]].concat());
            columns = c.reshaped(&[list.len(), k]);
        }
        // A scale of 1, and codes of 1.
        let block = [&[0x00, 0x3C][..], &[0x99; 16]].concat();
        let blocks = Guarded::new(&block.repeat((k / 32).saturating_mul(n).min(200)));
        let pack = || PackedMatrix::from_blocks(BlockFormat::Q4_0, &blocks, [k, n]);
        let ones = WildLayout::memory(1.0_f32);
        let Ok(x) = a.view(&ones) else { return Ok(()) };
        let is_sum = |y: f64| (y - k as f64).abs() < 1e-4;
        check::<f32>(&c, is_sum, |c| Gemm::new().run(x, &pack()?, c));
        check::<f16>(&c, is_sum, |c| Gemm::new().rounding(Rounding::I8).run(x, &pack()?, c));
        check::<f32>(&c, is_sum, |c| {
            let mut rounded = RoundedRows::new();
            rounded.round(x)?;
            Gemm::new().run_rounded(&rounded, &pack()?, c)
        });
        check::<bf16>(&columns, |y| y == 1.0, |out| pack()?.gather_columns(&ids(&list), out));
        check_slice(32 * list.len(), |y| y == 1.0, |out| dequantize_blocks(BlockFormat::Q4_0, &blocks, out));
    }

    fn slices(lens in [0..7_usize, 0..7_usize, 0..7_usize], list in vec(wild_size(), 0..3), numbers in [wild_float(), wild_float(), wild_float()], k in wild_size()) {
        let [len, x, other] = lens;
        let [p, temperature, uniform] = numbers;
        let x = Guarded::new(&vec![1.0_f32; x]);
        let other = Guarded::new(&vec![1.0_f32; other]);
        check_slice(len, |y| y == 1.0, |out| convert(&x, out));
        check_slice(len, |y| y == 0.0, |out| map(Function::Log, &x, out));
        for operand in [Operand::Scalar(1.0), Operand::Slice(&other), Operand::Row(&other), Operand::PerRow(&other)] {
            check_slice(len, |y| y == 0.0, |out| combine(Op::Sub, &x, operand, out));
            check_slice(len, |y| y == 3.0, |out| combine_in_place(Op::Add, out, operand));
        }
        check_slice(len, |y| y == 2.0 || y == 1.0, |out| fill_indexed(out, &ids(&list), 1.0));
        check_slice(len, |y| y == 2.0 || y == 2.0 / p, |out| penalize_repeats(out, &ids(&list), p));
        check_slice(len, |y| y == 2.0 || y == f32::NEG_INFINITY, |out| top_p(out, p));
        prop_assert_eq!(top_k(&x, &mut vec![0; len]).is_ok(), len <= x.len());
        let drawn = Sampler::new().top_k(k).top_p(p).temperature(temperature).sample(&x, uniform);
        prop_assert!(!tally(drawn.is_ok()) || drawn.is_ok_and(|id| (id as usize) < k.min(x.len())));
    }
}

#[test]
fn wild_views() {
    assert_successes(12, views);
}

#[test]
fn wild_products() {
    assert_successes(8, products);
}

#[test]
fn wild_slices() {
    assert_successes(8, slices);
}

#[test]
fn wild_blocks() {
    assert_successes(5, blocks);
}
