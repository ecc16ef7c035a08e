//! The paged KV cache.

use std::mem::MaybeUninit;

use tilewise_flash_core::{CacheConfig, KvCache, Storage};

use crate::arguments::{self, required};
use crate::status::{Failure, guarded};
use crate::tensor::Argument;
use crate::threads::on_threads;
use crate::{Status, Tensor, Threads};

/// A cache stores IEEE half-precision floats. This is the default.
pub const TILEWISE_CACHE_F16: usize = 0;
/// A cache stores bfloat16.
pub const TILEWISE_CACHE_BF16: usize = 1;
/// A cache stores 32-bit floats.
pub const TILEWISE_CACHE_F32: usize = 2;
/// A cache stores 8-bit integers, with a scale for each token and head.
pub const TILEWISE_CACHE_INT8: usize = 3;
/// A cache stores 4-bit integers.
pub const TILEWISE_CACHE_INT4: usize = 4;

/// The keys and values of many sequences. While one thread changes it, no other may use it.
#[derive(Debug)]
pub struct Cache(pub(crate) KvCache);

/// The options of `tilewise_cache_new`. Set `size`, and leave zero in what you do not need.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct CacheOptions {
    /// `sizeof(tilewise_cache_options)`. It lets later releases add fields.
    pub size: usize,
    /// `TILEWISE_CACHE_F16`, or another of the storages.
    pub storage: usize,
    /// The head size of values, if it is not that of keys.
    pub value_dim: usize,
    /// A limit on the memory in pages.
    pub capacity_bytes: usize,
}

/// Makes an empty `*cache`. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tilewise_cache_new(
    layers: usize,
    kv_heads: usize,
    head_dim: usize,
    options: *const CacheOptions,
    cache: *mut *mut Cache,
) -> Status {
    guarded(|| {
        // SAFETY: the header's rule covers both pointers, and `CacheOptions` is a size followed by integers.
        let (cache, options) = unsafe {
            (cache.cast::<MaybeUninit<*mut Cache>>().as_mut(), arguments::options(options)?)
        };
        let storage = match options.storage {
            TILEWISE_CACHE_F16 => Storage::F16,
            TILEWISE_CACHE_BF16 => Storage::Bf16,
            TILEWISE_CACHE_F32 => Storage::F32,
            TILEWISE_CACHE_INT8 => Storage::Int8,
            TILEWISE_CACHE_INT4 => Storage::Int4,
            other => {
                return Err(Failure::invalid(format_args!(
                    "options.storage is {other}, which is no storage"
                )));
            }
        };
        let or = |option: usize, default: usize| if option == 0 { default } else { option };
        let config = CacheConfig::new(layers, kv_heads, head_dim)
            .storage(storage)
            .value_dim(or(options.value_dim, head_dim))
            .capacity_bytes(or(options.capacity_bytes, usize::MAX));
        required("cache", cache)?.write(Box::into_raw(Box::new(Cache(KvCache::new(config)?))));
        Ok(())
    })
}

/// Frees a cache, with all its sequences. It may be null.
#[unsafe(no_mangle)]
pub extern "C" fn tilewise_cache_free(cache: Option<Box<Cache>>) {
    drop(cache);
}

/// Starts a new `*sequence`. It is empty if `parent` is 0. Otherwise it has the tokens of that
/// sequence, and the two share their pages until one of them appends.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tilewise_sequence_new(
    cache: Option<&mut Cache>,
    parent: u64,
    sequence: *mut u64,
) -> Status {
    guarded(|| {
        // SAFETY: the header's rule covers the pointer.
        let sequence =
            required("sequence", unsafe { sequence.cast::<MaybeUninit<u64>>().as_mut() })?;
        let Cache(cache) = required("cache", cache)?;
        sequence
            .write(if parent == 0 { cache.create() } else { cache.fork(parent.into()) }?.into());
        Ok(())
    })
}

/// Ends a sequence. The cache keeps its pages for reuse.
#[unsafe(no_mangle)]
pub extern "C" fn tilewise_sequence_free(cache: Option<&mut Cache>, sequence: u64) -> Status {
    guarded(|| Ok(required("cache", cache)?.0.free(sequence.into())?))
}

/// Adds tokens to one layer of a sequence. `keys` and `values` are `[tokens, kv_heads, dim]`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tilewise_sequence_append(
    cache: Option<&mut Cache>,
    sequence: u64,
    layer: usize,
    keys: Option<&Tensor>,
    values: Option<&Tensor>,
    threads: Option<&Threads>,
) -> Status {
    // SAFETY: the header's rule covers each pointer.
    guarded(|| unsafe {
        let Cache(cache) = required("cache", cache)?;
        let (keys, values) =
            (Argument::new("keys", keys)?.floats()?, Argument::new("values", values)?.floats()?);
        on_threads(threads, || Ok(cache.append(sequence.into(), layer, keys, values)?))
    })
}

/// Rolls every layer of a sequence back to `tokens` tokens.
#[unsafe(no_mangle)]
pub extern "C" fn tilewise_sequence_truncate(
    cache: Option<&mut Cache>,
    sequence: u64,
    tokens: usize,
) -> Status {
    guarded(|| Ok(required("cache", cache)?.0.truncate(sequence.into(), tokens)?))
}
