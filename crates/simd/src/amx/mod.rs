//! Intel's AMX: eight tile registers of up to 16 rows of 64 bytes, and one instruction,
//! `tdpbf16ps`, that multiplies a tile of 16 x 32 bf16 by one of 32 x 16.
//!
//! Each thread has a tile configuration, which gives every register its shape. ggml and oneDNN
//! expect theirs to stay loaded, so whoever changes it holds a [`HostConfig`].

mod emulation;
#[cfg(target_arch = "x86_64")]
mod hardware;

pub use emulation::AmxEmulation;
#[cfg(target_arch = "x86_64")]
pub use hardware::Amx;

/// The most rows in a tile register, and the words of four bytes in each row.
pub const TILE: usize = 16;

/// The operand of `ldtilecfg`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, align(64))]
pub struct TileConfig([u8; 64]);

impl TileConfig {
    /// No register is in use. Loading this is the same as `tilerelease`.
    const RELEASED: Self = Self([0; 64]);
    const PALETTE: usize = 0;
    const ROW_BYTES: usize = 16;
    const ROWS: usize = 48;

    /// Registers of full width with these heights. Panics unless each is 1 to [`TILE`].
    #[inline(always)]
    pub fn new(heights: [usize; 8]) -> Self {
        let mut bytes = [0; 64];
        bytes[Self::PALETTE] = 1;
        for (register, height) in heights.into_iter().enumerate() {
            assert!((1..=TILE).contains(&height));
            bytes[Self::ROW_BYTES + 2 * register] = 4 * TILE as u8;
            bytes[Self::ROWS + register] = height as u8;
        }
        Self(bytes)
    }

    fn height(&self, register: usize) -> usize {
        self.0[Self::ROWS + register].into()
    }
}

/// A proof that this process may use the tile registers, or their emulation. The constant
/// parameters are registers, from 0 to 7. Strides are in bytes.
pub trait TileUnit: Copy {
    /// The thread's configuration.
    fn config(self) -> TileConfig;

    /// Replaces the thread's configuration, and zeroes every register.
    fn load_config(self, config: &TileConfig);

    /// Zeroes a register.
    ///
    /// # Safety
    ///
    /// The thread's configuration is from [`TileConfig::new`].
    unsafe fn zero<const T: usize>(self);

    /// Loads a register.
    ///
    /// # Safety
    ///
    /// As [`zero`](Self::zero), and 64 bytes can be read at each of the register's rows.
    unsafe fn load<const T: usize>(self, start: *const u8, stride: usize);

    /// Stores a register.
    ///
    /// # Safety
    ///
    /// As [`zero`](Self::zero), and 64 bytes can be written at each of the register's rows.
    unsafe fn store<const T: usize>(self, start: *mut u8, stride: usize);

    /// `C += A * B`, where a word of A or B is a pair of bf16 along the depth, and one of C an `f32`.
    ///
    /// # Safety
    ///
    /// As [`zero`](Self::zero). The three differ, C and A have one height, and B has [`TILE`] rows.
    unsafe fn multiply<const C: usize, const A: usize, const B: usize>(self);

    /// Loads `config` unless the thread has it, since reading one is several times faster.
    #[inline(always)]
    fn configure(self, config: &TileConfig) {
        if self.config() != *config {
            self.load_config(config);
        }
    }
}

/// Evaluates `body` with `t` bound to the [`TileUnit`] of a [`Bf16Unit`](crate::Bf16Unit), and `d`
/// to its [`Bf16Dots`](crate::Bf16Dots) token. Panics unless it has tiles.
#[macro_export]
macro_rules! with_tile_unit {
    ($unit:expr, |$t:ident, $d:ident| $body:expr) => {
        match $unit {
            $crate::Bf16Unit::AmxEmulation => {
                let ($t, $d) = ($crate::amx::AmxEmulation, $crate::Bf16Emulation);
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::Bf16Unit::Amx($d, $t) => $body,
            other => unreachable!("{other:?} has no tiles"),
        }
    };
}

/// The configuration that a thread had, which is put back when this is dropped.
#[derive(Debug)]
pub struct HostConfig(crate::Bf16Unit, TileConfig);

impl HostConfig {
    /// Panics unless `unit` [has tiles](crate::Bf16Unit::has_tiles).
    pub fn save(unit: crate::Bf16Unit) -> Self {
        Self(unit, with_tile_unit!(unit, |t, _d| t.config()))
    }
}

impl Drop for HostConfig {
    fn drop(&mut self) {
        with_tile_unit!(self.0, |t, _d| t.configure(&self.1));
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::{Bf16Unit, Tier};

    type Words = [[u32; TILE]; TILE];

    fn product(t: impl TileUnit, height: usize, [mut c, a, b]: [Words; 3]) -> Words {
        t.configure(&TileConfig::new([height, height, TILE, 1, 1, 1, 1, 1]));
        // SAFETY: the configuration above suits the product, and each array is a whole tile.
        unsafe {
            t.load::<0>(c.as_ptr().cast(), 4 * TILE);
            t.load::<1>(a.as_ptr().cast(), 4 * TILE);
            t.load::<2>(b.as_ptr().cast(), 4 * TILE);
            t.multiply::<0, 1, 2>();
            t.store::<0>(c.as_mut_ptr().cast(), 4 * TILE);
        }
        c
    }

    fn pair(first: f32, second: f32) -> u32 {
        first.to_bits() >> 16 | second.to_bits() & 0xFFFF_0000
    }

    #[test]
    fn the_emulation_sums_even_and_odd_products_apart_and_flushes_subnormals() {
        let [mut c, mut a, mut b] = [[[0; TILE]; TILE]; 3];
        // In one chain, 2^24 + 1 would round to 2^24 and lose the 1.
        (a[0][0], a[0][1]) = (pair(4096.0, 1.0), pair(-4096.0, 0.0));
        (b[0][0], b[1][0]) = (pair(4096.0, 1.0), pair(4096.0, 0.0));
        c[0][0] = 0.5_f32.to_bits();
        (a[1][2], b[2][0]) = (pair(f32::MIN_POSITIVE / 2.0, 0.0), pair(1e30, 0.0));
        c[2][0] = 7;
        let c = product(AmxEmulation, 2, [c, a, b]);
        assert_eq!([c[0][0], c[1][0], c[2][0]], [1.5_f32.to_bits(), 0, 7]);
    }

    #[test]
    fn the_instruction_has_the_bits_of_its_emulation() {
        let rng = &mut Rng::with_seed(1);
        let mut value = || match rng.u8(..20) {
            0 => f32::from_bits(rng.u32(..1 << 23)),
            _ => (rng.f32() - 0.5) * 2_f32.powi(rng.i32(-12..12)),
        };
        for unit in Tier::available().filter_map(Bf16Unit::amx) {
            for height in (1..=TILE).cycle().take(1000) {
                let tiles = [[[(); TILE]; TILE]; 3]
                    .map(|tile| tile.map(|row| row.map(|()| pair(value(), value()))));
                let got = with_tile_unit!(unit, |t, _d| product(t, height, tiles));
                assert_eq!(got, product(AmxEmulation, height, tiles));
            }
        }
    }

    #[test]
    fn the_hosts_configuration_is_put_back() {
        for unit in Tier::available().filter_map(Bf16Unit::amx).chain([Bf16Unit::AmxEmulation]) {
            with_tile_unit!(
                unit,
                |t, _d| for own in [TileConfig::new([3; 8]), TileConfig::RELEASED] {
                    t.load_config(&own);
                    let saved = HostConfig::save(unit);
                    t.configure(&TileConfig::new([TILE; 8]));
                    drop(saved);
                    assert_eq!(t.config(), own);
                }
            );
        }
    }
}
