//! What the tiers on `std::arch` share: how a token and its vectors are declared.

#[cfg(target_arch = "aarch64")]
use std::arch::is_aarch64_feature_detected as is_detected;
#[cfg(target_arch = "x86_64")]
use std::arch::is_x86_feature_detected as is_detected;

use wide::bytemuck::Pod;

macro_rules! declare_tokens {
    ($($(#[$doc:meta])* $arch:literal $token:ident $entry:ident [$($feature:tt)+])*) => {$(
        $(#[$doc])*
        #[cfg(target_arch = $arch)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct $token(pub(super) ());

        #[cfg(target_arch = $arch)]
        const _: () = {
            impl super::Sealed for $token {}

            impl crate::Token for $token {
                const FEATURES: crate::Features = crate::Features::$token;
            }

            impl $token {
                pub(crate) fn detect() -> Option<Self> {
                    ($(is_detected!($feature))&&+).then_some(Self(()))
                }
            }
        };
    )*};
}
feature_sets!(declare_tokens);

/// Declares the items that every token of an extension has alike.
macro_rules! extends {
    ($tier:ident) => {
        type Tier = $tier;

        #[inline(always)]
        fn tier(self) -> $tier {
            $tier(())
        }
    };
}

/// Like `operations!`, for bodies made of register-only intrinsics of the token's features.
macro_rules! intrinsics {
    ($(fn $name:ident($s:ident $(, $arg:ident: $type:ty)*) $(-> $out:ty)? $body:block)*) => {
        operations! {$(
            fn $name($s $(, $arg: $type)*) $(-> $out)? {
                // SAFETY: `self` exists only after `detect` found the features.
                unsafe { $body }
            }
        )*}
    };
}

/// Declares a vector with operators. Only a token makes one, so it is proof of the features too.
macro_rules! vector {
    ($name:ident($raw:ty): $($trait:ident $method:ident $intrinsic:ident),+) => {
        #[derive(Clone, Copy, Debug)]
        pub struct $name($raw);
        $(impl std::ops::$trait for $name {
            type Output = Self;
            intrinsics! { fn $method(self, other: Self) -> Self { Self($intrinsic(self.0, other.0)) } }
        })+
    };
}

/// Declares `barrier`: an instruction that does nothing, which the compiler must keep in its place.
macro_rules! barrier {
    ($raw:ty: $class:ident, $feature:tt, $comment:literal) => {
        #[inline]
        #[target_feature(enable = $feature)]
        fn barrier(mut x: $raw) -> $raw {
            // SAFETY: the template is a comment, so nothing runs.
            unsafe {
                std::arch::asm!($comment, inout($class) x, options(nomem, nostack, preserves_flags))
            };
            x
        }
    };
}

/// The first bytes of `value` as a `U`, or `value` followed by zeros if `U` is larger.
#[inline(always)]
pub(super) fn resize<T: Pod, U: Pod>(value: T) -> U {
    // Slices would say the same, but this is in every load, and they take long to optimise away.
    // SAFETY: each arm stays within the larger of the two types, and a `Pod` accepts any bits.
    unsafe {
        if const { size_of::<U>() <= size_of::<T>() } {
            return (&raw const value).cast::<U>().read_unaligned();
        }
        let mut out = U::zeroed();
        (&raw mut out).cast::<T>().write_unaligned(value);
        out
    }
}
