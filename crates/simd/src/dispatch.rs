//! Entering code that is compiled with a token's target features.
//!
//! The macros declare their `#[target_feature]` functions where they are used. A profile therefore
//! names each kernel and its tier, as in `tilewise_primitives::softmax::softmax_row::on::avx2`.

use crate::tiers::Sealed;

/// Calls a macro with every token that needs target features: its architecture, its name, the name
/// of its entry points, and its features. Detection and code generation both use this one list.
#[doc(hidden)]
#[macro_export]
macro_rules! feature_sets {
    ($($callback:tt)+) => {
        $($callback)+! {
            /// NEON, which every 64-bit Arm CPU has.
            "aarch64" Neon neon ["neon"]
            /// NEON with `sdot`.
            "aarch64" Sdot sdot ["neon" "dotprod"]
            /// NEON with i8mm, as Graviton 3 and Apple's M2 have it.
            "aarch64" I8mm i8mm ["neon" "dotprod" "i8mm"]
            /// AVX2 as Haswell has it.
            "x86_64" Avx2 avx2 ["avx2" "fma" "f16c"]
            /// AVX2 with VNNI, as Alder Lake and Zen 5 have it.
            "x86_64" AvxVnni avx_vnni ["avx2" "fma" "f16c" "avxvnni"]
            /// AVX-512 as Skylake has it.
            "x86_64" Avx512 avx512
                ["avx512f" "avx512bw" "avx512dq" "avx512vl" "avx2" "fma" "f16c"]
            /// AVX-512 with VNNI, as Cascade Lake and Zen 4 have it.
            "x86_64" Avx512Vnni avx512_vnni
                ["avx512f" "avx512bw" "avx512dq" "avx512vl" "avx2" "fma" "f16c" "avx512vnni"]
            /// AVX-512 with BF16, as Zen 4 and Sapphire Rapids have it.
            "x86_64" Avx512Bf16 avx512_bf16
                ["avx512f" "avx512bw" "avx512dq" "avx512vl" "avx2" "fma" "f16c" "avx512bf16"]
        }
    };
}

macro_rules! declare_features {
    ($($(#[$doc:meta])* $arch:literal $token:ident $entry:ident [$($feature:tt)+])*) => {
        /// A set of target features.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Features {
            /// Only those of the build's target.
            Baseline,
            $($(#[$doc])* $token,)*
        }
    };
}
feature_sets!(declare_features);

/// A zero-sized proof that the CPU has some target features. Only detection makes one.
pub trait Token: Copy + Sealed {
    /// The features that it proves.
    const FEATURES: Features;
}

/// Declares `on(token, kernel)`, which calls `kernel` from a function that has the token's features.
#[doc(hidden)]
#[macro_export]
macro_rules! entry_points {
    ($($(#[$doc:meta])* $arch:literal $token:ident $entry:ident [$($feature:tt)+])*) => {
        #[inline(always)]
        fn on<T: $crate::Token, R>(_: T, kernel: impl FnOnce() -> R) -> R {
            $(
                #[cfg(target_arch = $arch)]
                if const { matches!(T::FEATURES, $crate::Features::$token) } {
                    $(#[target_feature(enable = $feature)])+
                    #[inline(never)]
                    fn $entry<R>(kernel: impl FnOnce() -> R) -> R {
                        kernel()
                    }
                    // SAFETY: a token of this type exists only if `detect` found these features.
                    return unsafe { $entry(kernel) };
                }
            )*
            #[inline(never)]
            fn portable<R>(kernel: impl FnOnce() -> R) -> R {
                kernel()
            }
            portable(kernel)
        }
    };
}

/// Evaluates `body` with `s` bound to the token of the current tier, or of a given one, in a function
/// that has the tier's features.
#[macro_export]
macro_rules! dispatch {
    (|$s:ident| $body:expr) => {
        $crate::dispatch!($crate::Cpu::current().tier, |$s| $body)
    };
    ($tier:expr, |$s:ident| $body:expr) => {{
        $crate::feature_sets!($crate::entry_points);
        $crate::with_tier!($tier, |$s| on(
            $s,
            #[inline(always)]
            || $body
        ))
    }};
}

/// Like [`dispatch!`], but leaves `body` to call [`outline!`](crate::outline).
#[macro_export]
macro_rules! with_tier {
    (|$s:ident| $body:expr) => {
        $crate::with_tier!($crate::Cpu::current().tier, |$s| $body)
    };
    ($tier:expr, |$s:ident| $body:expr) => {
        match $tier {
            $crate::Tier::Portable($s) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::Tier::Neon($s) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::Tier::Avx2($s) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::Tier::Avx512($s) => $body,
        }
    };
}

/// Evaluates `body` in a function of its own, which has the features of any [`Token`].
#[macro_export]
macro_rules! outline {
    ($token:expr, $body:expr) => {{
        $crate::feature_sets!($crate::entry_points);
        on(
            $token,
            #[inline(always)]
            || $body,
        )
    }};
}
