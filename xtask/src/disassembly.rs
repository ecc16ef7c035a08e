//! Checks that every intrinsic was inlined.
//!
//! A kernel that loses its target features still gives the right answer, at a tenth of the speed,
//! because each intrinsic becomes a call.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};

use crate::conform;
use crate::shell::{Run, command};

pub(crate) fn run() -> Result<()> {
    if !cfg!(all(target_arch = "x86_64", target_os = "linux")) {
        eprintln!("the disassembly is checked on x86-64 Linux only");
        return Ok(());
    }
    let listing = command("objdump")
        .args(["--disassemble", "--demangle", "--no-show-raw-insn"])
        .arg(conform::build()?)
        .read();
    let listing = listing.context("the disassembly check needs objdump, from binutils")?;
    for register in ["%zmm", "%ymm"] {
        ensure!(
            listing.lines().any(|line| line.contains("vfmadd") && line.contains(register)),
            "no multiply-add uses {register}"
        );
    }
    let outlined = outlined_intrinsics(&listing);
    ensure!(outlined.is_empty(), "these are called instead of inlined: {outlined:#?}");
    Ok(())
}

/// An intrinsic has a body of its own only if something calls it.
fn outlined_intrinsics(listing: &str) -> BTreeSet<&str> {
    let functions = listing
        .lines()
        .filter_map(|line| line.strip_suffix(">:")?.split_once(" <"))
        .map(|(_, name)| name);
    functions.filter(|name| name.contains("core_arch") && name.contains("::_mm")).collect()
}

#[test]
fn an_outlined_intrinsic_is_found() {
    let listing = "0010 <core::core_arch::x86::fma::_mm256_fmadd_ps>:\n  10:\tret\n0020 <tilewise_simd::tile::run>:\n";
    assert_eq!(
        Vec::from_iter(outlined_intrinsics(listing)),
        ["core::core_arch::x86::fma::_mm256_fmadd_ps"]
    );
}
