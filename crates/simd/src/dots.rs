//! Integer dot products, and the extensions of a tier that make them one instruction.
//!
//! Every token gives the exact sums, so no result depends on which one runs.

#[cfg(target_arch = "x86_64")]
use crate::tiers::{Avx2, Avx512, Avx512Vnni, AvxVnni};
#[cfg(target_arch = "aarch64")]
use crate::tiers::{I8mm, Sdot};
use crate::tiers::{Portable, Sealed};
use crate::{Features, Lanewise, MAX_LANES, Simd, Tier, Token};

/// The integer vector of a token's tier.
pub type Ints<D> = <<D as Dots>::Tier as Lanewise>::I32;

/// A zero-sized proof of a tier, and of whatever extends it.
///
/// A *quad* is the four bytes of a lane, and an *octet* is two adjacent quads. Signed bytes must not
/// be -128.
pub trait Dots: Token {
    /// The tier that is extended.
    type Tier: Simd;
    /// Whether partial sums are two `i16` in each lane, which must not overflow.
    const NARROW: bool;
    /// What [`add_quads`](Self::add_quads) takes off each unsigned byte: 0 or 128.
    const BIAS: i32;
    /// Whether [`add_octets`](Self::add_octets) is one instruction, which does the work of two dot
    /// products. The bias is then 0.
    const HAS_OCTETS: bool = false;

    /// The tier's own token.
    fn tier(self) -> Self::Tier;

    /// Adds the four products `(unsigned - BIAS) * signed` of each lane to `sums`.
    fn add_quads(self, sums: Ints<Self>, unsigned: Ints<Self>, signed: Ints<Self>) -> Ints<Self>;

    /// Adds the four products of each lane to a partial sum. The `small` bytes are below 128.
    fn add_small_quads(
        self,
        partial: Ints<Self>,
        small: Ints<Self>,
        signed: Ints<Self>,
    ) -> Ints<Self>;

    /// A partial sum as an `i32`.
    #[inline(always)]
    fn widen(self, partial: Ints<Self>) -> Ints<Self> {
        let s = self.tier();
        if Self::NARROW { s.dot_pairs(partial, s.splat_int(0x0001_0001)) } else { partial }
    }

    /// Reads each lane as two `i16`, and adds their two products to `sums`.
    #[inline(always)]
    fn add_pairs(self, sums: Ints<Self>, a: Ints<Self>, b: Ints<Self>) -> Ints<Self> {
        self.tier().dot_pairs(a, b) + sums
    }

    /// Arm's `usmmla`. Every four lanes of each operand are two octets, and the dot product of
    /// unsigned octet `i` and signed octet `j` is added to lane `2 * i + j`.
    fn add_octets(self, sums: Ints<Self>, unsigned: Ints<Self>, signed: Ints<Self>) -> Ints<Self> {
        (0..2).fold(sums, |sums, quad| {
            let unsigned = shuffle(self.tier(), [unsigned; 2], |lane| lane & !1 | quad);
            let signed =
                shuffle(self.tier(), [signed; 2], |lane| lane & !3 | (lane & 1) << 1 | quad);
            self.add_quads(sums, unsigned, signed)
        })
    }

    /// Two octets in every four lanes.
    fn splat_octets(self, octets: [[i32; 2]; 2]) -> Ints<Self> {
        self.tier().load_int([octets; MAX_LANES / 4].as_flattened().as_flattened())
    }

    /// The lanes of two vectors, alternating.
    fn zip(self, x: [Ints<Self>; 2]) -> [Ints<Self>; 2] {
        let lanes = Self::Tier::LANES;
        [0, lanes / 2].map(|first| shuffle(self.tier(), x, |i| i % 2 * lanes + first + i / 2))
    }

    /// The inverse of [`zip`](Self::zip).
    fn unzip(self, x: [Ints<Self>; 2]) -> [Ints<Self>; 2] {
        [0, 1].map(|first| shuffle(self.tier(), x, |lane| 2 * lane + first))
    }
}

/// Lane `i` is lane `source(i)` of the two vectors, laid end to end. Only emulations use it.
fn shuffle<S: Simd>(s: S, x: [S::I32; 2], source: impl Fn(usize) -> usize) -> S::I32 {
    let mut both = [0; 2 * MAX_LANES];
    s.store_int(&mut both, x[0]);
    s.store_int(&mut both[S::LANES..], x[1]);
    s.load_int(&std::array::from_fn::<_, MAX_LANES, _>(|lane| both[source(lane % S::LANES)]))
}

/// An extension in software, on any tier: VNNI with a bias of 0, Arm's `sdot` with 128, and i8mm
/// with 0 and `OCTETS`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Emulation<S, const BIAS: i32, const OCTETS: bool = false>(pub S);

impl<S, const BIAS: i32, const OCTETS: bool> Sealed for Emulation<S, BIAS, OCTETS> {}

impl<S: Simd, const BIAS: i32, const OCTETS: bool> Token for Emulation<S, BIAS, OCTETS> {
    const FEATURES: Features = S::FEATURES;
}

impl<S: Simd, const BIAS: i32, const OCTETS: bool> Dots for Emulation<S, BIAS, OCTETS> {
    type Tier = S;
    const NARROW: bool = false;
    const BIAS: i32 = BIAS;
    const HAS_OCTETS: bool = OCTETS;

    #[inline(always)]
    fn tier(self) -> S {
        self.0
    }

    #[inline(always)]
    fn add_quads(self, sums: S::I32, unsigned: S::I32, signed: S::I32) -> S::I32 {
        let bias = self.0.splat_int(BIAS.wrapping_mul(0x0101_0101));
        let biased = self.add_small_quads(sums, unsigned, signed);
        if BIAS == 0 {
            biased
        } else {
            biased - self.add_small_quads(self.0.splat_int(0), bias, signed)
        }
    }

    #[inline(always)]
    fn add_small_quads(self, partial: S::I32, small: S::I32, signed: S::I32) -> S::I32 {
        let s = self.0;
        let lower = s.splat_int(0x00FF_00FF);
        let upper = s.splat_int(!0x00FF_00FF);
        // In the upper half of an `i16`, a byte keeps its sign and is 256 times too large.
        let even = s.dot_pairs(small & lower, s.shl(signed, 8) & upper);
        let odd = s.dot_pairs(s.shr(small, 8) & lower, signed & upper);
        partial + s.shr(even + odd, 8)
    }
}

/// A tier that this CPU can run, with or without its extension.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each variant is the token of that name")]
#[repr(u8)]
pub enum Extended {
    Portable(Emulation<Portable, 0>),
    #[cfg(target_arch = "aarch64")]
    Sdot(Sdot),
    #[cfg(target_arch = "aarch64")]
    I8mm(I8mm),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(AvxVnni),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(Avx512Vnni),
}

impl Extended {
    /// Every tier and every extension that this CPU can run.
    pub fn available() -> impl Iterator<Item = Self> {
        Tier::available().flat_map(Self::of)
    }

    /// The tier alone, and then with each extension that this CPU has, slowest first.
    pub(crate) fn of(tier: Tier) -> impl Iterator<Item = Self> {
        let extensions = match tier {
            Tier::Portable(_) => [None; 2],
            #[cfg(target_arch = "aarch64")]
            Tier::Neon(_) => [Sdot::detect().map(Self::Sdot), I8mm::detect().map(Self::I8mm)],
            #[cfg(target_arch = "x86_64")]
            Tier::Avx2(_) => [AvxVnni::detect().map(Self::AvxVnni), None],
            #[cfg(target_arch = "x86_64")]
            Tier::Avx512(_) => [Avx512Vnni::detect().map(Self::Avx512Vnni), None],
        };
        [Self::plain(tier)].into_iter().chain(extensions.into_iter().flatten())
    }

    pub(crate) fn plain(tier: Tier) -> Self {
        match tier {
            Tier::Portable(s) => Self::Portable(Emulation(s)),
            // Few cores lack `sdot`, and for them the portable tier is NEON too.
            #[cfg(target_arch = "aarch64")]
            Tier::Neon(_) => Self::Portable(Emulation(Portable)),
            #[cfg(target_arch = "x86_64")]
            Tier::Avx2(s) => Self::Avx2(s),
            #[cfg(target_arch = "x86_64")]
            Tier::Avx512(s) => Self::Avx512(s),
        }
    }
}

/// Evaluates `body` with `d` bound to the current [`Dots`] token, or to a given one. Unlike
/// [`dispatch!`](crate::dispatch!), it leaves `body` to call [`outline!`](crate::outline).
#[macro_export]
macro_rules! with_dots {
    (|$d:ident| $body:expr) => {
        $crate::with_dots!($crate::Cpu::current().dots, |$d| $body)
    };
    ($extended:expr, |$d:ident| $body:expr) => {
        match $extended {
            $crate::Extended::Portable($d) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::Extended::Sdot($d) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::Extended::I8mm($d) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::Extended::Avx2($d) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::Extended::AvxVnni($d) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::Extended::Avx512($d) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::Extended::Avx512Vnni($d) => $body,
        }
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every unsigned byte meets every signed one, in each position of a quad and in all at once.
    fn check<D: Dots>(d: D) {
        let s = d.tier();
        let first = |x: Ints<D>| {
            let mut lanes = [0; MAX_LANES];
            s.store_int(&mut lanes, x);
            lanes[0]
        };
        let splat = |quad: [u8; 4]| s.splat_int(i32::from_le_bytes(quad));
        for (w, a) in (0..=255_u8).flat_map(|w| (-127..=127_i8).map(move |a| (w, a))) {
            for a in [[a, 0, 0, 0], [0, a, 0, 0], [0, 0, a, 0], [0, 0, 0, a], [a; 4]] {
                let sum: i32 = a.iter().copied().map(i32::from).sum();
                let a = splat(a.map(i8::cast_unsigned));
                let got = first(d.add_quads(s.splat_int(7), splat([w; 4]), a));
                assert_eq!(got, 7 + (i32::from(w) - D::BIAS) * sum);
                let partial = d.add_small_quads(s.splat_int(0), splat([w / 2; 4]), a);
                assert_eq!(first(d.widen(partial)), i32::from(w / 2) * sum);
            }
        }
        let pairs = s.splat_int(0x7FFF_8000);
        assert_eq!(first(d.add_pairs(s.splat_int(1), pairs, pairs)), 1 + 32767 * 32767 + (1 << 30));
    }

    fn check_octets<D: Dots>(d: D) {
        let s = d.tier();
        let quads = [0xFF80_0102_u32, 0x0304_05FE].map(|first| {
            let first = first.cast_signed();
            s.load_int(&std::array::from_fn::<_, MAX_LANES, _>(|lane| first ^ lane as i32))
        });
        let rows = [[0x7F81_02FD, 0x0000_0100], [0x1111_1111, !0x7E7E_7E7E]];
        let start = [s.splat_int(5), s.splat_int(-9)];
        let (sums, octets) = (d.zip(start), d.zip(quads));
        let got = d.unzip([0, 1].map(|i| d.add_octets(sums[i], octets[i], d.splat_octets(rows))));
        for row in 0..2 {
            let add = |sums, i: usize| d.add_quads(sums, quads[i], s.splat_int(rows[row][i]));
            let [got, want] = [got[row], (0..2).fold(start[row], add)]
                .map(|x| s.lanes(s.as_floats(x)).map(f32::to_bits));
            assert_eq!(got[..D::Tier::LANES], want[..D::Tier::LANES]);
        }
    }

    #[test]
    fn every_instruction_and_emulation_is_exact() {
        for extended in Extended::available() {
            with_dots!(extended, |d| {
                check(d);
                check_octets(d);
                check(Emulation::<_, 0>(d.tier()));
                check(Emulation::<_, 128>(d.tier()));
            });
        }
    }
}
