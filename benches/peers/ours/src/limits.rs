//! Loops that do nothing but multiply and add, or nothing but read.

use std::hint::black_box;
use std::sync::Arc;

use anyhow::Result;
use protocol::{Call, Variants, Workload};
use tilewise_simd::{
    Bf16Dots, Cpu, Dots, LINE, Lanewise, Simd, dispatch, outline, prefetch, with_bf16_dots,
    with_dots,
};
use tilewise_strided::Buffer;

/// Enough independent chains to fill two ports with a latency of up to six.
const CHAINS: usize = 12;

/// The shape is the FLOPs, and the bytes, of one call on all threads. The referee takes the best
/// of the readers, as CPUs differ in what they like.
pub fn all(workload: &Workload) -> Result<Variants> {
    let [flops, bytes] = workload.dims()?;
    let threads = rayon::current_num_threads();
    let on_all = |job: fn(usize) -> f32| -> Call {
        Box::new(move |_, _| Ok(Some(rayon::broadcast(|_| job(flops / threads)))))
    };
    let mut variants = vec![
        ("f32 peak", on_all(float_peak)),
        ("integer peak", on_all(|operations| with_dots!(|d| dot_products(d, operations)))),
        ("bf16 peak", on_all(bf16_peak)),
    ];

    let mut data = Buffer::on_huge_pages(bytes)?;
    // Pages that are all alike might be merged by the host, and then come from cache.
    data.as_mut_slice::<i32>().iter_mut().zip(0..).for_each(|(word, index)| *word = index);
    let data = Arc::new(data);
    for (name, reader) in READERS {
        let data = data.clone();
        let share = bytes / size_of::<f32>() / threads;
        let call: Call = Box::new(move |_, _| {
            let of = |thread: usize| reader(&data.as_slice()[thread * share..][..share]);
            Ok(Some(rayon::broadcast(|thread| of(thread.index()))))
        });
        variants.push((name, call));
    }
    Ok(variants)
}

type Reader = fn(&[f32]) -> f32;

const READERS: [(&str, Reader); 9] = [
    ("read 1 stream", read::<1, 0>),
    ("read 1 stream, 2 KiB ahead", read::<1, 2048>),
    ("read 1 stream, 8 KiB ahead", read::<1, 8192>),
    ("read 2 streams", read::<2, 0>),
    ("read 2 streams, 4 KiB ahead", read::<2, 4096>),
    ("read 3 streams", read::<3, 0>),
    ("read 4 streams", read::<4, 0>),
    ("read 4 streams, 2 KiB ahead", read::<4, 2048>),
    ("read 8 streams, 1 KiB ahead", read::<8, 1024>),
];

fn float_peak(flops: usize) -> f32 {
    dispatch!(|s| multiply_add(s, flops))
}

fn bf16_peak(flops: usize) -> f32 {
    match Cpu::current().bf16 {
        Some(unit) => with_bf16_dots!(unit, |d| bf16_products(d, flops)),
        None => float_peak(flops),
    }
}

fn bf16_products<D: Bf16Dots>(d: D, flops: usize) -> f32 {
    let s = d.tier();
    outline!(d, {
        let halves = s.splat_int(black_box(0x3F00_3F00));
        let mut sums = black_box([s.splat(1.0); CHAINS]);
        for _ in 0..flops / (4 * CHAINS * <D::Tier>::LANES) {
            for sum in &mut sums {
                *sum = d.add_products(*sum, halves, halves);
            }
        }
        s.sum_lanes(black_box(sums)[0])
    })
}

fn dot_products<D: Dots>(d: D, operations: usize) -> f32 {
    let s = d.tier();
    outline!(d, {
        let mut bytes = s.splat_int(black_box(1));
        let mut sums = black_box([bytes; CHAINS]);
        for _ in 0..operations / (8 * CHAINS * <D::Tier>::LANES) {
            for sum in &mut sums {
                // Otherwise one product would serve every chain.
                bytes = s.barrier_int(bytes);
                *sum = d.add_small_quads(*sum, bytes, bytes);
            }
        }
        s.sum_lanes(s.to_float(black_box(sums)[0]))
    })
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

/// Reads all of `data` in so many streams, fetching `LEAD` bytes ahead unless that is 0.
fn read<const STREAMS: usize, const LEAD: usize>(data: &[f32]) -> f32 {
    let lines = data.as_chunks::<{ LINE / size_of::<f32>() }>().0;
    // An odd length, so that the streams fall in different cache sets. They overlap by a few lines.
    let apart = (lines.len() / STREAMS - 49) | 1;
    let len = lines.len() - (STREAMS - 1) * apart;
    dispatch!(|s| {
        let mut bits = [s.splat_int(0); STREAMS];
        for index in 0..len {
            for stream in 0..STREAMS {
                let line = &lines[stream * apart + index];
                if LEAD > 0 {
                    prefetch(line.as_ptr().wrapping_byte_add(LEAD));
                }
                bits[stream] = s.as_ints(s.load(line)) | bits[stream];
            }
        }
        s.sum_lanes(s.as_floats(black_box(bits)[0]))
    })
}
