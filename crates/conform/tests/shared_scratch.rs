//! How the scratch that calls share grows with the threads. That scratch lasts as long as the process,
//! so this test has a process of its own: after any other, its first call would seem to need less.

use rayon::prelude::*;
use tilewise_flash_core::{Context, Scoring, Visibility, attention};
use tilewise_primitives::{Gemm, ViewMut};
use tilewise_testkit::{CountingAllocator, on_threads, ones};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

#[test]
fn calls_inside_tasks_do_not_keep_scratch_for_the_square_of_the_threads() {
    const THREADS: usize = 64;
    let attend = |keys: usize| {
        let out = &mut [0.0_f32; 16 * 64];
        let context = Context::tensors(ones(&[keys, 1, 64]), ones(&[keys, 1, 64]));
        let out = ViewMut::new(out, &[1, 16, 64]).unwrap();
        attention(ones(&[1, 16, 64]), context, out, Visibility::all(), &Scoring::new()).unwrap();
    };
    let multiply = || {
        let out = &mut vec![0.0_f32; 48 * 4096];
        let out = ViewMut::new(out, &[48, 4096]).unwrap();
        Gemm::new().run(ones(&[48, 160]), ones(&[160, 4096]), out).unwrap();
    };
    for call in [&(|| attend(10_000)) as &(dyn Fn() + Sync), &multiply] {
        on_threads(THREADS, || {
            let for_all_threads = CountingAllocator::bytes_kept(call);
            let more = CountingAllocator::bytes_kept(|| {
                rayon::broadcast(|_| call());
                (0..THREADS).into_par_iter().for_each(|_| call());
            });
            // However the calls overlap, each thread keeps one worker's scratch, and the other shared
            // buffers are for 1/2, 1/3, ... 1/32 of the threads. That is about 4 times as much.
            assert!(more < 8 * for_all_threads, "{more} bytes, after {for_all_threads}");
        });
    }
}
