//! Loops that do nothing but multiply and add, or nothing but read.

use std::hint::black_box;

use anyhow::Result;
use protocol::{Call, Variants, Workload};
use tilewise_simd::{Dots, LINE, Lanewise, Simd, dispatch, prefetch, with_dots};

/// Enough independent chains to fill two ports with a latency of up to six.
const CHAINS: usize = 12;
const STREAMS: usize = 4;

/// The shape is the FLOPs, and the bytes, of one call on all threads.
pub fn all(workload: &Workload) -> Result<Variants> {
    let [flops, bytes] = workload.dims()?;
    let threads = rayon::current_num_threads();
    let data = vec![1.0_f32; bytes / size_of::<f32>()];
    let peak: Call = Box::new(move |_, _| {
        Ok(Some(rayon::broadcast(|_| dispatch!(|s| multiply_add(s, flops / threads)))))
    });
    let bandwidth: Call = Box::new(move |_, _| {
        let share = data.len() / threads;
        Ok(Some(rayon::broadcast(|thread| {
            dispatch!(|s| read(s, &data[thread.index() * share..][..share]))
        })))
    });
    let integer_peak: Call = Box::new(move |_, _| {
        Ok(Some(rayon::broadcast(|_| with_dots!(|d| dot_products(d, flops / threads)))))
    });
    Ok(vec![("peak", peak), ("bandwidth", bandwidth), ("integer peak", integer_peak)])
}

fn dot_products<D: Dots>(d: D, operations: usize) -> f32 {
    let s = d.tier();
    d.run(
        #[inline(always)]
        || {
            let mut bytes = s.splat_int(black_box(1));
            let mut sums = black_box([bytes; CHAINS]);
            for _ in 0..operations / (8 * CHAINS * <D::Tier>::LANES) {
                for sum in &mut sums {
                    // Otherwise one product would serve every chain.
                    bytes = s.settle_int(bytes);
                    *sum = d.add_small_quads(*sum, bytes, bytes);
                }
            }
            s.sum_lanes(s.to_float(black_box(sums)[0]))
        },
    )
}

#[inline(always)]
fn multiply_add<S: Simd>(s: S, flops: usize) -> f32 {
    let factor = s.splat(black_box(0.5));
    let mut sums = black_box([s.splat(1.0); CHAINS]);
    for _ in 0..flops / (2 * CHAINS * S::LANES) {
        for sum in &mut sums {
            *sum = s.mul_add(*sum, factor, factor);
        }
    }
    let mut total = factor;
    for sum in sums {
        total = total + sum;
    }
    s.sum_lanes(total)
}

#[inline(always)]
fn read<S: Simd>(s: S, data: &[f32]) -> f32 {
    let mut sums = [s.splat(0.0); STREAMS];
    let line = LINE / size_of::<f32>();
    // A few pages short, so that the streams fall in different cache sets.
    let stream_len = data.len() / STREAMS - 3 * 1024 - line;
    for start in (0..stream_len - line).step_by(line) {
        for (stream, sum) in sums.iter_mut().enumerate() {
            let values = &data[stream * stream_len + start..][..line];
            prefetch(values.as_ptr().wrapping_byte_add(2048));
            *sum = *sum + s.load(values);
        }
    }
    s.sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]))
}
