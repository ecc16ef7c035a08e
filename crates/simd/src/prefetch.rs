//! Asking for memory before it is needed. These are hints: any address is allowed.

use std::sync::LazyLock;

/// The bytes in a cache line.
pub const LINE: usize = 64;

/// How memory comes fastest. That depends on the core's own prefetchers, not on its vectors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fetching {
    /// A page ahead and in several streams, as on Skylake, where each line brings its neighbour.
    Far,
    /// Every line in order, with a short lead. On Zen, more crowds out the core's prefetcher.
    Near,
}

impl Fetching {
    /// The way that suits this CPU.
    #[inline]
    pub fn best() -> Self {
        static BEST: LazyLock<Fetching> =
            LazyLock::new(|| if is_intel() { Fetching::Far } else { Fetching::Near });
        *BEST
    }

    /// The bytes by which a prefetch leads a loop that reads memory in order.
    #[inline]
    pub fn lead(self) -> usize {
        match self {
            Self::Far => 4096,
            Self::Near => 1536,
        }
    }
}

#[cfg(target_arch = "x86_64")]
fn is_intel() -> bool {
    let vendor = std::arch::x86_64::__cpuid(0);
    [vendor.ebx, vendor.edx, vendor.ecx].map(u32::to_le_bytes).as_flattened() == b"GenuineIntel"
}

#[cfg(not(target_arch = "x86_64"))]
fn is_intel() -> bool {
    false
}

/// Starts loading the line at `address` into the nearest cache.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    // Stable Rust has no prefetch for other targets.
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
