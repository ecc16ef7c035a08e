//! What the tiers on `std::arch` share: how a token and its vectors are declared.

#[cfg(target_arch = "aarch64")]
pub(super) use std::arch::is_aarch64_feature_detected as is_detected;
#[cfg(target_arch = "x86_64")]
pub(super) use std::arch::is_x86_feature_detected as is_detected;

use wide::bytemuck::{Pod, bytes_of, bytes_of_mut};

/// Declares a token. One list of features feeds both detection and code generation.
macro_rules! token {
    ($(#[$doc:meta])* $name:ident: $($feature:tt),+) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct $name(());

        impl super::Sealed for $name {}

        impl $name {
            pub(crate) fn detect() -> Option<Self> {
                ($(super::tokens::is_detected!($feature))&&+).then_some(Self(()))
            }

            $(#[target_feature(enable = $feature)])+
            #[inline]
            fn with_features<R>(kernel: impl FnOnce() -> R) -> R {
                kernel()
            }
        }
    };
}

/// Declares the two methods that every token of an extension has alike.
macro_rules! extends {
    ($tier:ident) => {
        type Tier = $tier;

        #[inline(always)]
        fn tier(self) -> $tier {
            $tier(())
        }

        #[inline(always)]
        fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
            // SAFETY: `self` exists only after `detect` found the features.
            unsafe { Self::with_features(kernel) }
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

/// Declares `settle`: an instruction that does nothing, which the compiler must keep in its place.
macro_rules! settle {
    ($raw:ty: $class:ident, $feature:tt, $comment:literal) => {
        #[inline]
        #[target_feature(enable = $feature)]
        fn settle(mut x: $raw) -> $raw {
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
    let mut out = U::zeroed();
    let common = size_of::<T>().min(size_of::<U>());
    bytes_of_mut(&mut out)[..common].copy_from_slice(&bytes_of(&value)[..common]);
    out
}
