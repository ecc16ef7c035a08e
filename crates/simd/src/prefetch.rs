//! Prefetch instructions. These are hints: any address is allowed.

/// The bytes in a cache line.
pub const LINE: usize = 64;

/// Starts loading the line at `address` into L1.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and changes nothing that a program can see.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags));
    }
    // Stable Rust has no prefetch for other targets.
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// Starts loading the line at `address` into L2.
#[inline(always)]
pub fn prefetch_l2<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and changes nothing that a program can see.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// Prefetches the lines that lie `distance` bytes beyond `values`.
#[inline(always)]
pub fn prefetch_ahead<T, const N: usize>(values: &[T; N], distance: usize) {
    for line in 0..size_of_val(values) / LINE {
        prefetch(values.as_ptr().wrapping_byte_add(distance + line * LINE));
    }
}

/// Prefetches `len` bytes from `start`, all at once. More than about ten lines stall the core.
#[inline(always)]
pub fn prefetch_bytes<T>(start: *const T, len: usize) {
    for line in 0..len.div_ceil(LINE) {
        prefetch(start.wrapping_byte_add(line * LINE));
    }
}
