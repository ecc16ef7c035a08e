//! Reading the pointers, arrays and option structs that a caller passes.

use std::{mem, slice};

use crate::status::{Failure, Result, require};

/// Options are a few hundred bytes at most. A greater `size` was never set.
const MAX_OPTIONS_BYTES: usize = 4096;

pub(crate) fn required<T>(argument: &str, pointer: Option<T>) -> Result<T> {
    pointer.ok_or_else(|| Failure::invalid(format_args!("{argument} is null")))
}

/// An array that may be null if it is empty.
///
/// # Safety
///
/// `start` is null, or valid for `len` elements for the lifetime `'a`.
pub(crate) unsafe fn array<'a, T>(argument: &str, start: *const T, len: usize) -> Result<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    require!(!start.is_null(), "{argument} is null");
    require!(start.is_aligned(), "{argument} is not aligned to {} bytes", align_of::<T>());
    require!(len <= isize::MAX as usize / size_of::<T>(), "{argument} cannot have {len} elements");
    // SAFETY: the checks above cover null, alignment and overflow, and this function's condition the rest.
    Ok(unsafe { slice::from_raw_parts(start, len) })
}

/// Copies an options struct that may come from an older or a newer header. Fields that the caller
/// lacks are zero, which is every option's default. Fields that we lack must be zero.
///
/// # Safety
///
/// `T` starts with a `usize`, and any bits are valid for it. `options` is null, or valid for as many
/// bytes as that first field says.
pub(crate) unsafe fn options<T>(options: *const T) -> Result<T> {
    // SAFETY: zeros are valid for `T`, by this function's condition.
    let mut copy: T = unsafe { mem::zeroed() };
    if options.is_null() {
        return Ok(copy);
    }
    // SAFETY: the first field is always there, by this function's condition.
    let size = unsafe { options.cast::<usize>().read_unaligned() };
    require!(
        (size_of::<usize>()..=MAX_OPTIONS_BYTES).contains(&size)
            && size.is_multiple_of(align_of::<T>()),
        "options.size is {size}, but it must be set to sizeof(options)"
    );
    let (bytes, known) = (options.cast::<u8>(), size.min(size_of::<T>()));
    // SAFETY: `options` has `size` bytes, and both it and `copy` have the first `known` of them.
    let unknown = unsafe {
        bytes.copy_to_nonoverlapping((&raw mut copy).cast(), known);
        slice::from_raw_parts(bytes.add(known), size - known)
    };
    require!(
        unknown.iter().all(|&byte| byte == 0),
        "options sets a field that needs a later Tilewise"
    );
    Ok(copy)
}

/// Makes `list` that many copies of `value`. Running out of memory is a failure.
pub(crate) fn refill<T: Clone>(list: &mut Vec<T>, len: usize, value: T) -> Result<()> {
    list.clear();
    list.try_reserve(len)?;
    list.resize(len, value);
    Ok(())
}
