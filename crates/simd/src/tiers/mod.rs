//! The tiers. Each file holds operations, never algorithms.

/// Defines methods that are forced inline.
macro_rules! operations {
    ($(fn $name:ident($s:ident $(, $arg:ident: $type:ty)*) $(-> $out:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name($s $(, $arg: $type)*) $(-> $out)? $body
    )*};
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[macro_use]
mod tokens;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

pub(crate) use portable::Portable;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(crate) use tokens::*;

/// Keeps other crates from adding a tier.
pub trait Sealed {}
