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

#[cfg(target_arch = "aarch64")]
pub(crate) use neon::{Neon, Sdot};
pub(crate) use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub(crate) use {
    avx2::Avx2, avx2::AvxVnni, avx512::Avx512, avx512::Avx512Bf16, avx512::Avx512Vnni,
};

/// Keeps other crates from adding a tier.
pub trait Sealed {}
