//! Arm's dot product of signed bytes, which extends the portable tier.

use std::arch::aarch64::int32x4_t;
use std::arch::{asm, is_aarch64_feature_detected};
use std::mem::transmute;

use wide::i32x4;

use super::Portable;
use crate::Dots;

/// Proof of `sdot`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sdot(());

impl Sdot {
    pub(crate) fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }

    #[target_feature(enable = "dotprod")]
    #[inline]
    fn with_features<R>(kernel: impl FnOnce() -> R) -> R {
        kernel()
    }
}

/// The intrinsic is not stable.
#[target_feature(enable = "dotprod")]
#[inline]
fn sdot(mut sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: this function has the feature, and the instruction touches only its registers.
    unsafe {
        asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
            inout(vreg) sums, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

impl Dots for Sdot {
    type Tier = Portable;
    const NARROW: bool = false;
    const BIAS: i32 = 128;

    operations! {
        fn tier(self) -> Portable { Portable }
        fn add_quads(self, sums: i32x4, unsigned: i32x4, signed: i32x4) -> i32x4 {
            self.add_small_quads(sums, unsigned ^ i32x4::splat(!0x7F7F_7F7F), signed)
        }
        fn add_small_quads(self, partial: i32x4, small: i32x4, signed: i32x4) -> i32x4 {
            // SAFETY: `self` exists only after `detect` found the feature. Both types are four `i32`.
            unsafe {
                let raw = transmute::<[i32x4; 3], [int32x4_t; 3]>([partial, small, signed]);
                transmute::<int32x4_t, i32x4>(sdot(raw[0], raw[1], raw[2]))
            }
        }
    }

    #[inline(always)]
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        // SAFETY: `self` exists only after `detect` found the feature.
        unsafe { Self::with_features(kernel) }
    }
}
