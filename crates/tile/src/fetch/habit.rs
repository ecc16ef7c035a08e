//! What each kind of core wants from a prefetch.

use std::sync::LazyLock;

/// How memory comes fastest. That depends on the core's own prefetchers, and so not on the tier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fetching {
    /// A page ahead and in several streams, as on Skylake, where each line brings its neighbour.
    Streams,
    /// A page ahead and every line in order, as on Zen 5.
    Far,
    /// In order with a short lead. On Zen 3, more crowds out the core's prefetcher.
    Near,
}

impl Fetching {
    /// The way that suits this CPU.
    #[inline]
    pub fn best() -> Self {
        static BEST: LazyLock<Fetching> = LazyLock::new(Fetching::detect);
        *BEST
    }

    /// The bytes by which a prefetch leads a loop that reads memory in order.
    #[inline]
    pub fn lead(self) -> usize {
        if self == Self::Near { 1536 } else { 4096 }
    }

    /// Whether a loop that only waits for memory should read a few places side by side, and leave
    /// fetching to the core. On Zen 3 that is up to a third faster than reading in order. No other
    /// core has been timed.
    #[inline]
    pub fn gains_from_streams(self) -> bool {
        self == Self::Near && cfg!(target_arch = "x86_64")
    }

    fn detect() -> Self {
        #[cfg(target_arch = "x86_64")]
        {
            let vendor = std::arch::x86_64::__cpuid(0);
            let name = [vendor.ebx, vendor.edx, vendor.ecx].map(u32::to_le_bytes);
            if name.as_flattened() == b"GenuineIntel" {
                return Self::Streams;
            }
            if is_x86_feature_detected!("avx512f") {
                return Self::Far;
            }
        }
        Self::Near
    }
}
