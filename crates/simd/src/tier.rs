//! Choosing a tier at run time.

#[cfg(target_arch = "aarch64")]
use crate::tiers::Neon;
use crate::tiers::Portable;
#[cfg(target_arch = "x86_64")]
use crate::tiers::{Avx2, Avx512};

/// A tier that this CPU can run, with its token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Tier {
    /// Whatever the build's target has: SSE2, NEON or wasm SIMD.
    Portable(Portable),
    /// NEON, with its conversions of f16.
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
    /// AVX2 with FMA and F16C.
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    /// AVX-512 F, BW, DQ and VL.
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
}

impl Tier {
    /// Every tier that this CPU can run, slowest first.
    pub fn available() -> impl Iterator<Item = Self> {
        [
            Some(Self::Portable(Portable)),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().map(Self::Neon),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Self::Avx512),
        ]
        .into_iter()
        .flatten()
    }

    /// The tier's name in `TILEWISE_TIER`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Portable(_) => "portable",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "neon",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
        }
    }

    /// The tier with this name if the CPU has it, or else the best.
    pub(crate) fn at_most(name: &str) -> Self {
        let named = Self::available().find(|tier| tier.name() == name);
        named.or_else(|| Self::available().last()).unwrap_or(Self::Portable(Portable))
    }
}

#[cfg(test)]
mod tests {
    use super::Tier;

    #[test]
    fn the_variable_lowers_the_tier_and_never_raises_it() {
        let best = Tier::available().last().unwrap();
        for tier in Tier::available() {
            assert_eq!(Tier::at_most(tier.name()), tier);
        }
        for name in ["avx512", "", "amx"] {
            assert_eq!(Tier::at_most(name), best);
        }
    }

    /// The best tier by the system's own list of features. That list is the host's under an
    /// emulator, so `cargo xtask cross` names the tier instead.
    fn expected_best() -> Option<String> {
        if let Ok(name) = std::env::var("TILEWISE_EXPECT_TIER") {
            return Some(name);
        }
        if !cfg!(target_arch = "x86_64") {
            return Some(if cfg!(target_arch = "aarch64") { "neon" } else { "portable" }.into());
        }
        let listing = std::fs::read_to_string("/proc/cpuinfo").ok()?;
        let flags = listing.lines().find(|line| line.starts_with("flags"))?;
        let has =
            |wanted: &str| wanted.split(' ').all(|one| flags.split(' ').any(|flag| flag == one));
        let name = match [has("avx2 fma f16c"), has("avx512f avx512bw avx512dq avx512vl")] {
            [true, true] => "avx512",
            [true, false] => "avx2",
            [false, _] => "portable",
        };
        Some(name.into())
    }

    #[test]
    #[cfg_attr(
        all(target_arch = "x86_64", not(target_os = "linux")),
        ignore = "needs /proc/cpuinfo"
    )]
    fn detection_finds_the_best_tier_and_the_variable_lowers_it() {
        let best = expected_best().unwrap();
        assert_eq!(Tier::available().last().unwrap().name(), best);

        let asked = std::env::var("TILEWISE_TIER").unwrap_or_default();
        let x86 = ["portable", "avx2", "avx512"];
        let ladder = if best == "neon" { &["portable", "neon"][..] } else { &x86 };
        let lower = ladder.iter().copied().find(|&name| name == best || name == asked);
        assert_eq!(Some(crate::Cpu::current().tier.name()), lower);
    }
}
