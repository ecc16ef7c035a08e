//! All that the kernels know of the CPU, as one value.

use std::mem::transmute;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::{Bf16Emulation, Bf16Unit, Extended, Tier};

/// The instructions that kernels use, and the core that they are tuned for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Cpu {
    /// The width of vectors.
    pub tier: Tier,
    /// The integer dot products. No result depends on them.
    pub dots: Extended,
    /// The dot products of bf16, if there are any.
    pub bf16: Option<Bf16Unit>,
    /// Decides how memory is read. No result depends on it.
    pub core: Core,
}

/// The bytes of the current [`Cpu`]. A lock would hang a child that is forked during detection.
static CURRENT: AtomicU32 = AtomicU32::new(UNDETECTED);
/// No enum in a `Cpu` has a discriminant of 255.
const UNDETECTED: u32 = u32::MAX;

impl Cpu {
    /// What was detected at the first call, as lowered by `TILEWISE_TIER` and `TILEWISE_EXTENSIONS`.
    #[inline]
    pub fn current() -> Self {
        match CURRENT.load(Relaxed) {
            UNDETECTED => Self::detect(),
            // SAFETY: any other value is the bytes of a `Cpu`, from `to_bits`.
            bits => unsafe { transmute::<u32, Self>(bits) },
        }
    }

    /// Makes this the current CPU of the whole process, so that a test can reach every path.
    pub fn make_current(self) {
        CURRENT.store(self.to_bits(), Relaxed);
    }

    /// Every CPU that this one can stand in for with the same results: each kind of core, with and
    /// without each integer extension.
    pub fn equivalents(self) -> impl Iterator<Item = Self> {
        Extended::of(self.tier)
            .flat_map(move |dots| Core::ALL.map(|core| Self { dots, core, ..self }))
    }

    #[cold]
    fn detect() -> Self {
        let variable = |name| std::env::var(name).unwrap_or_default();
        let tier = Tier::at_most(&variable("TILEWISE_TIER"));
        let fastest = Extended::of(tier).last();
        let (dots, bf16) = match &*variable("TILEWISE_EXTENSIONS") {
            "off" => (None, None),
            "emulated" => (fastest, Some(Bf16Unit::Emulation(Bf16Emulation))),
            "amx-emulated" => (fastest, Some(Bf16Unit::AmxEmulation)),
            "amx" => (fastest, Bf16Unit::amx(tier).or(Bf16Unit::extension_of(tier))),
            _ => (fastest, Bf16Unit::extension_of(tier)),
        };
        let cpu =
            Self { tier, dots: dots.unwrap_or(Extended::plain(tier)), bf16, core: Core::detect() };
        // Another thread may have been first.
        let _ = CURRENT.compare_exchange(UNDETECTED, cpu.to_bits(), Relaxed, Relaxed);
        Self::current()
    }

    fn to_bits(self) -> u32 {
        // SAFETY: `transmute` checks that there are four bytes, so each field is only its `u8` tag.
        unsafe { transmute::<Self, u32>(self) }
    }
}

/// A family of cores whose hardware prefetchers behave alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Core {
    /// Intel's cores, as timed on Skylake and Sapphire Rapids.
    Intel,
    /// AMD's cores from family 26 on, as timed on Zen 5.
    Zen5,
    /// Other x86 cores with AVX-512, as timed on Zen 4.
    Zen4,
    /// Other x86 cores without it, as timed on Zen 3.
    Zen3,
    /// Cores that have not been timed.
    Unknown,
}

impl Core {
    const ALL: [Self; 5] = [Self::Intel, Self::Zen5, Self::Zen4, Self::Zen3, Self::Unknown];

    /// Whether software prefetches should be few and near. On Zen 3 they slow the hardware's down.
    #[inline]
    pub fn prefers_few_prefetches(self) -> bool {
        matches!(self, Self::Zen3 | Self::Unknown)
    }

    /// The prefetch distance, in bytes, of a loop that reads memory in order.
    #[inline]
    pub fn prefetch_distance(self) -> usize {
        if self.prefers_few_prefetches() { 1536 } else { 4096 }
    }

    /// Whether prefetches should alternate among several pages. Intel's cores follow each page
    /// apart, and load cache lines in pairs.
    #[inline]
    pub fn interleaves_prefetches(self) -> bool {
        self == Self::Intel
    }

    /// Whether weights that come from memory should be prefetched into L1, and not only into L2. One
    /// row of block weights is then up to a fifth faster on Zen 5, but a quarter slower on Zen 4.
    #[inline]
    pub fn streams_into_l1(self) -> bool {
        self == Self::Zen5
    }

    /// Whether a memory-bound loop should read a few streams side by side. On Zen 3 that is up to a
    /// third faster than reading in order.
    #[inline]
    pub fn prefers_several_streams(self) -> bool {
        self == Self::Zen3
    }

    #[cfg(target_arch = "x86_64")]
    fn detect() -> Self {
        use std::arch::x86_64::__cpuid;
        // Miri cannot run `cpuid`.
        if cfg!(miri) {
            return Self::Unknown;
        }
        let (vendor, version) = (__cpuid(0), __cpuid(1).eax);
        let vendor = [vendor.ebx, vendor.edx, vendor.ecx].map(u32::to_le_bytes);
        let family = (version >> 8 & 0xF) + (version >> 20 & 0xFF);
        match is_x86_feature_detected!("avx512f") {
            _ if vendor.as_flattened() == b"GenuineIntel" => Self::Intel,
            true if family >= 26 => Self::Zen5,
            true => Self::Zen4,
            false => Self::Zen3,
        }
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn detect() -> Self {
        Self::Unknown
    }
}
