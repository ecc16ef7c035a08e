//! AMX in software, as Intel's manual describes it. It panics where the hardware would fault.

use std::cell::RefCell;

use super::{TILE, TileConfig, TileUnit};

/// The instructions of AMX, on any CPU.
#[derive(Clone, Copy, Debug)]
pub struct AmxEmulation;

struct Registers {
    config: TileConfig,
    tiles: [[[u32; TILE]; TILE]; 8],
}

thread_local! {
    // Boxed, so that a thread which never emulates does not pay for the registers.
    static REGISTERS: RefCell<Box<Registers>> =
        RefCell::new(Box::new(Registers { config: TileConfig::RELEASED, tiles: [[[0; _]; _]; _] }));
}

impl Registers {
    fn rows(&mut self, register: usize) -> &mut [[u32; TILE]] {
        let height = self.config.height(register);
        assert!(height > 0, "tmm{register} is not configured");
        &mut self.tiles[register][..height]
    }

    fn multiply(&mut self, [c, a, b]: [usize; 3]) {
        assert!(c != a && c != b && a != b);
        assert!(self.rows(c).len() == self.rows(a).len() && self.rows(b).len() == TILE);
        let halves = |pair: u32| [pair << 16, pair & 0xFFFF_0000].map(f32::from_bits).map(flushed);
        let (a, b) = (self.tiles[a], self.tiles[b].map(|row| row.map(halves)));
        for (c, a) in self.rows(c).iter_mut().zip(a) {
            // The even and the odd products are summed apart, from zero. A product of two bf16 is
            // exact unless it overflows or underflows, so it needs no fused addition.
            let mut sums = [[0.0; 2]; TILE];
            for (a, b) in a.map(halves).iter().zip(&b) {
                for (sums, b) in sums.iter_mut().zip(b) {
                    *sums = [0, 1].map(|half| flushed(a[half] * b[half] + sums[half]));
                }
            }
            for (c, [even, odd]) in c.iter_mut().zip(sums) {
                *c = flushed(flushed(f32::from_bits(*c)) + flushed(even + odd)).to_bits();
            }
        }
    }
}

#[inline(always)]
fn flushed(x: f32) -> f32 {
    if x.abs() < f32::MIN_POSITIVE { 0_f32.copysign(x) } else { x }
}

impl TileUnit for AmxEmulation {
    fn config(self) -> TileConfig {
        REGISTERS.with_borrow(|registers| registers.config)
    }

    fn load_config(self, &config: &TileConfig) {
        REGISTERS.with_borrow_mut(|registers| {
            **registers = Registers { config, tiles: [[[0; _]; _]; _] }
        });
    }

    unsafe fn zero<const T: usize>(self) {
        REGISTERS.with_borrow_mut(|registers| registers.rows(T).fill([0; TILE]));
    }

    unsafe fn load<const T: usize>(self, start: *const u8, stride: usize) {
        REGISTERS.with_borrow_mut(|registers| {
            for (index, row) in registers.rows(T).iter_mut().enumerate() {
                // SAFETY: each row can be read, by this method's safety condition.
                *row = unsafe { start.add(index * stride).cast::<[u32; TILE]>().read_unaligned() };
            }
        });
    }

    unsafe fn store<const T: usize>(self, start: *mut u8, stride: usize) {
        REGISTERS.with_borrow_mut(|registers| {
            for (index, row) in registers.rows(T).iter().enumerate() {
                // SAFETY: each row can be written, by this method's safety condition.
                unsafe { start.add(index * stride).cast::<[u32; TILE]>().write_unaligned(*row) };
            }
        });
    }

    unsafe fn multiply<const C: usize, const A: usize, const B: usize>(self) {
        REGISTERS.with_borrow_mut(|registers| registers.multiply([C, A, B]));
    }
}
