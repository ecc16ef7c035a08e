//! Allocating without aborting the interpreter.

use crate::error::{Error, Result};

pub(crate) fn filled<T: Clone>(len: usize, value: T) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(|error| Error::new(error.to_string()))?;
    values.resize(len, value);
    Ok(values)
}

/// Asks for huge pages under a large result, as NumPy does for its arrays. PyTorch's results are often
/// fresh memory, and a fault for each small page can take as long as the product that fills them.
pub(crate) fn prefer_huge_pages(bytes: &mut [u8]) {
    const HUGE_PAGE: usize = 2 << 20;
    if bytes.len() < 2 * HUGE_PAGE {
        return;
    }
    let aligned = bytes.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
    let whole = (bytes.len() - aligned) / HUGE_PAGE * HUGE_PAGE;
    let _pages = &mut bytes[aligned..][..whole];
    #[cfg(target_os = "linux")]
    // SAFETY: the range is whole pages of `bytes`, and this advice changes no contents.
    unsafe {
        libc::madvise(_pages.as_mut_ptr().cast(), whole, libc::MADV_HUGEPAGE)
    };
}

/// Gives the memory that the process has freed back to the system. glibc would keep all of it that lies
/// below a live allocation.
#[pyo3::pyfunction]
pub(crate) fn release_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: the function has no preconditions.
    unsafe {
        libc::malloc_trim(0)
    };
}
