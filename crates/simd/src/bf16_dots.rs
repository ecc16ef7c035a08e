//! Dot products of bf16, and the extension that makes them one instruction.
//!
//! Unlike the integer ones, they round in their own way. So a CPU without the instruction does not
//! imitate it, and the emulation runs only when it is asked for.

use crate::math::round_to_bf16;
#[cfg(target_arch = "x86_64")]
use crate::tiers::Avx512Bf16;
use crate::tiers::{Portable, Sealed};
use crate::{Features, Lanewise, MAX_LANES, Simd, Tier, Token};

type F32Vector<D> = <<D as Bf16Dots>::Tier as Lanewise>::F32;
/// Two bf16 in each lane. The first is the lower half.
type Pairs<D> = <<D as Bf16Dots>::Tier as Lanewise>::I32;

/// A zero-sized proof of a tier that multiplies pairs of bf16. Subnormals count as zero.
pub trait Bf16Dots: Token {
    /// The tier that is extended.
    type Tier: Simd;

    /// The tier's own token.
    fn tier(self) -> Self::Tier;

    /// Adds each lane's second product to `sums`, and then its first.
    fn add_products(self, sums: F32Vector<Self>, a: Pairs<Self>, b: Pairs<Self>)
    -> F32Vector<Self>;

    /// Rounds two vectors, and pairs their lanes.
    fn pair_across(self, first: F32Vector<Self>, second: F32Vector<Self>) -> Pairs<Self>;

    /// Rounds two vectors, and lays them end to end.
    fn pair_along(self, first: F32Vector<Self>, second: F32Vector<Self>) -> Pairs<Self>;
}

/// The instructions of AVX-512 BF16 in software.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bf16Emulation;

const UPPER_HALF: i32 = -1 << 16;

impl Bf16Emulation {
    #[inline(always)]
    fn flushed(x: F32Vector<Self>) -> F32Vector<Self> {
        let s = Portable;
        let signed_zero = s.as_floats(s.as_ints(x) & s.splat_int(i32::MIN));
        s.select(s.lt(s.abs(x), s.splat(f32::MIN_POSITIVE)), signed_zero, x)
    }
}

impl Sealed for Bf16Emulation {}

impl Token for Bf16Emulation {
    const FEATURES: Features = Features::Baseline;
}

impl Bf16Dots for Bf16Emulation {
    type Tier = Portable;

    #[inline(always)]
    fn tier(self) -> Portable {
        Portable
    }

    // One copy is enough: nobody runs this for speed.
    #[inline(never)]
    fn add_products(
        self,
        sums: F32Vector<Self>,
        a: Pairs<Self>,
        b: Pairs<Self>,
    ) -> F32Vector<Self> {
        let s = Portable;
        // A product of two bf16 is exact, so it needs no fused addition.
        [0, 16].into_iter().fold(Self::flushed(sums), |sums, shift| {
            let half = |x| Self::flushed(s.as_floats(s.shl(x, shift) & s.splat_int(UPPER_HALF)));
            Self::flushed(half(a) * half(b) + sums)
        })
    }

    fn pair_across(self, first: F32Vector<Self>, second: F32Vector<Self>) -> Pairs<Self> {
        let s = Portable;
        let rounded = |x| s.as_ints(round_to_bf16(s, Self::flushed(x)));
        (s.shr(rounded(first), 16) & s.splat_int(!UPPER_HALF)) | rounded(second)
    }

    fn pair_along(self, first: F32Vector<Self>, second: F32Vector<Self>) -> Pairs<Self> {
        let s = Portable;
        let mut both = [0.0; 2 * MAX_LANES];
        s.store(&mut both, first);
        s.store(&mut both[Portable::LANES..], second);
        let every_other = |from: usize| s.vector(&std::array::from_fn(|i| both[from + 2 * i]));
        self.pair_across(every_other(0), every_other(1))
    }
}

/// What multiplies bf16.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each variant is the token of that name")]
#[repr(u8)]
pub enum Bf16Unit {
    Emulation(Bf16Emulation),
    AmxEmulation,
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512Bf16),
    #[cfg(target_arch = "x86_64")]
    Amx(Avx512Bf16, crate::amx::Amx),
}

impl Bf16Unit {
    /// Whether it multiplies whole [tiles](crate::amx). Vectors then only round and pair.
    #[inline]
    pub fn has_tiles(self) -> bool {
        match self {
            Self::AmxEmulation => true,
            #[cfg(target_arch = "x86_64")]
            Self::Amx(..) => true,
            _ => false,
        }
    }

    /// AMX, if the CPU has it and the system lets this process use it.
    pub(crate) fn amx(tier: Tier) -> Option<Self> {
        match Self::extension_of(tier)? {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(vectors) => crate::amx::Amx::request().map(|amx| Self::Amx(vectors, amx)),
            _ => None,
        }
    }

    pub(crate) fn extension_of(tier: Tier) -> Option<Self> {
        match tier {
            #[cfg(target_arch = "x86_64")]
            Tier::Avx512(_) => Avx512Bf16::detect().map(Self::Avx512),
            _ => None,
        }
    }
}

/// Evaluates `body` with `d` bound to a unit's [`Bf16Dots`] token.
#[macro_export]
macro_rules! with_bf16_dots {
    ($unit:expr, |$d:ident| $body:expr) => {
        match $unit {
            $crate::Bf16Unit::Emulation($d) => $body,
            $crate::Bf16Unit::AmxEmulation => {
                let $d = $crate::Bf16Emulation;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::Bf16Unit::Avx512($d) | $crate::Bf16Unit::Amx($d, _) => $body,
        }
    };
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    /// The first lanes of what each operation makes of these values.
    fn results<D: Bf16Dots>(d: D, values: &[f32; 2 * MAX_LANES + 1]) -> [i32; 3] {
        let s = d.tier();
        let from = |start: usize| s.load(&values[start..]);
        let along = d.pair_along(from(0), from(MAX_LANES));
        let across = d.pair_across(from(2), from(3));
        [along, across, s.as_ints(d.add_products(from(4), along, across))]
            .map(|x| s.lanes(s.as_floats(x))[0].to_bits().cast_signed())
    }

    #[test]
    fn the_emulation_rounds_to_even_and_adds_the_second_product_first() {
        let mut values = [0.0; _];
        values[..5].copy_from_slice(&[1.0 + 1.0 / 256.0, -4096.0, 1.0 + 3.0 / 256.0, 4096.0, 2e7]);
        let sum = 2e7 - 4096.0 * 4096.0 + (1.0_f32 + 4.0 / 256.0);
        let want = [0xC580_3F80, 0x4580_3F82, sum.to_bits()].map(u32::cast_signed);
        assert_eq!(results(Bf16Emulation, &values), want);
    }

    #[test]
    fn an_instruction_has_the_bits_of_its_emulation() {
        let rng = &mut Rng::with_seed(1);
        for unit in Tier::available().filter_map(Bf16Unit::extension_of) {
            for _ in 0..100_000 {
                let values = std::array::from_fn(|_| match rng.u8(..20) {
                    0 => f32::from_bits(rng.u32(..1 << 23)),
                    _ => (rng.f32() - 0.5) * 2_f32.powi(rng.i32(-12..12)),
                });
                let got = with_bf16_dots!(unit, |d| results(d, &values));
                assert_eq!(got, results(Bf16Emulation, &values), "{:?}", &values[..5]);
            }
        }
    }
}
