//! The instructions of AMX, whose intrinsics are not stable.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;

use super::{TileConfig, TileUnit};

/// A proof that the CPU has AMX-BF16, and that the system lets this process use it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Amx(());

impl Amx {
    /// Asks Linux for the tile registers. It refuses if a thread's signal stack is too small to
    /// hold them, and afterwards it refuses such stacks. So nothing asks unless the user has.
    pub(crate) fn request() -> Option<Self> {
        const AMX_BF16: u32 = 1 << 22;
        const AMX_TILE: u32 = 1 << 24;
        const ARCH_PRCTL: isize = 158;
        const ARCH_REQ_XCOMP_PERM: usize = 0x1023;
        const XFEATURE_XTILEDATA: usize = 18;
        if cfg!(any(miri, not(target_os = "linux")))
            || !__cpuid_count(7, 0).edx & (AMX_BF16 | AMX_TILE) != 0
        {
            return None;
        }
        let status: isize;
        // SAFETY: the test above returns on any system but Linux, where this call takes no pointer.
        unsafe {
            asm!(
                "syscall",
                inlateout("rax") ARCH_PRCTL => status,
                in("rdi") ARCH_REQ_XCOMP_PERM, in("rsi") XFEATURE_XTILEDATA,
                lateout("rcx") _, lateout("r11") _,
                options(nostack),
            );
        }
        (status == 0).then_some(Self(()))
    }
}

// The compiler never uses the tile registers, and keeps these blocks in order because none is `pure`.
impl TileUnit for Amx {
    #[inline(always)]
    fn config(self) -> TileConfig {
        let mut config = TileConfig::RELEASED;
        // SAFETY: `request` found the instruction, which writes the 64 bytes of `config`.
        unsafe {
            asm!("sttilecfg [{}]", in(reg) &raw mut config, options(nostack, preserves_flags))
        };
        config
    }

    #[inline(always)]
    fn load_config(self, config: &TileConfig) {
        // SAFETY: `request` found the instruction. A `TileConfig` is valid, because it comes from
        // `new`, from `config`, or is all zeros.
        unsafe {
            asm!("ldtilecfg [{}]", in(reg) config, options(readonly, nostack, preserves_flags))
        };
    }

    #[inline(always)]
    unsafe fn zero<const T: usize>(self) {
        // SAFETY: the register is configured, by this method's safety condition.
        unsafe { asm!("tilezero tmm{}", const T, options(nomem, nostack, preserves_flags)) };
    }

    #[inline(always)]
    unsafe fn load<const T: usize>(self, start: *const u8, stride: usize) {
        // SAFETY: the register is configured and its rows can be read, by this method's safety condition.
        unsafe {
            asm!(
                "tileloadd tmm{}, [{} + {}]", const T, in(reg) start, in(reg) stride,
                options(readonly, nostack, preserves_flags),
            );
        }
    }

    #[inline(always)]
    unsafe fn store<const T: usize>(self, start: *mut u8, stride: usize) {
        // SAFETY: the register is configured and its rows can be written, by this method's safety condition.
        unsafe {
            asm!(
                "tilestored [{} + {}], tmm{}", in(reg) start, in(reg) stride, const T,
                options(nostack, preserves_flags),
            );
        }
    }

    #[inline(always)]
    unsafe fn multiply<const C: usize, const A: usize, const B: usize>(self) {
        // SAFETY: the registers' shapes fit, by this method's safety condition.
        unsafe {
            asm!(
                "tdpbf16ps tmm{}, tmm{}, tmm{}", const C, const A, const B,
                options(nomem, nostack, preserves_flags),
            );
        }
    }
}
