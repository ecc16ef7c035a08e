//! Some paths are taken on only one kind of core, or without an extension. This runs them all here.
//!
//! It changes the current CPU of the whole process, so it is the only test in its file.

use tilewise_primitives::*;
use tilewise_reduce::Reduction;
use tilewise_simd::Cpu;
use tilewise_testkit::{Guarded, assert_same_bits, random};

fn products() -> Result<Vec<f32>> {
    const N: usize = 130;
    let mut all = Vec::new();
    // The deepest is more blocks than the one-row kernel has scratch for.
    for k in [256, 260, 1024, 4352] {
        let (x, wide) = (random::<f32>(1, 19 * k), random::<f32>(2, N * k));
        let (half, brain) = (random::<f16>(3, N * k), random::<bf16>(4, N * k));
        let shape = [N, k];
        let mut layers = vec![
            Linear::new(View::new(&wide, &shape)?)?,
            Linear::new(View::new(&half, &shape)?)?,
            Linear::new(View::new(&brain, &shape)?)?.with_f32_activations(),
            Linear::from_packed(PackedMatrix::quantized(View::new(&wide, &shape)?.transposed())?)?,
        ];
        for &format in BlockFormat::ALL.iter().filter(|_| k == 1024) {
            // With these bits clear, every scale is finite.
            let bytes = Vec::from_iter(
                random::<u8>(5, format.size_bytes(N * k)?).iter().map(|byte| byte & 0xBB),
            );
            layers.push(Linear::new(Weights::new(format, &bytes, &shape)?)?);
        }
        let mut routing = Routing::new();
        routing.assign(&[1, 0], 2, 2)?;
        for layer in &layers {
            for m in [1, 3, 19] {
                let mut out = vec![f32::NAN; m * N];
                layer.run(View::new(&x[..m * k], &[m, k])?, ViewMut::new(&mut out, &[m, N])?)?;
                all.extend(out);
            }
            let mut out = [f32::NAN; N];
            layer.run_routed(
                View::new(&x[..k], &[1, k])?,
                &routing,
                ViewMut::new(&mut out, &[2, N / 2])?,
            )?;
            all.extend(out);
        }
        // A plain B of one panel is read in place, up to its guard page.
        let (panel, mut out) = (Guarded::new(&wide[..k * 64]), [f32::NAN; 64]);
        Gemm::new().run(
            View::new(&x[..k], &[1, k])?,
            View::new(&panel, &[k, 64])?,
            ViewMut::new(&mut out, &[1, 64])?,
        )?;
        all.extend(out);
    }
    Ok(all)
}

/// Only an input of 16 MiB or more is read in several streams.
fn reductions(x: View<'_, f32>) -> Result<Vec<f32>> {
    let mut all = vec![f32::NAN; 2 * x.shape()[0]];
    let (sums, maxima) = all.split_at_mut(x.shape()[0]);
    Reduction::over(&[1]).sum(x, sums.into())?;
    Reduction::over(&[1]).max(x, maxima.into())?;
    let (rows, mut normed) = (x.narrowed(0, 0..2)?, vec![f32::NAN; 2 * x.shape()[1]]);
    Norm::rms(&vec![1.0_f32; x.shape()[1]], 1e-5)
        .run(rows, ViewMut::new(&mut normed, rows.shape())?)?;
    Ok([all, normed].concat())
}

#[test]
fn no_result_depends_on_the_core_or_on_an_integer_extension() -> Result<()> {
    let values = random::<f32>(1, 1031 * 4099);
    let results =
        || Ok::<_, Error>([products()?, reductions(View::new(&values, &[1031, 4099])?)?].concat());
    let want = results()?;
    assert!(want.iter().all(|x| x.is_finite()));
    for cpu in Cpu::current().equivalents() {
        cpu.make_current();
        assert_eq!(Cpu::current(), cpu);
        assert_same_bits(&results()?, &want);
    }
    Ok(())
}
