//! Checks that every intrinsic was inlined, and that the register tile was unrolled.
//!
//! Either slip still gives the right answer. A kernel that loses its target features runs at a tenth
//! of the speed, because each intrinsic becomes a call.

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
    // One turn of the tile is four steps of six rows, by four vectors or by two.
    for (register, turn) in [("%zmm", 4 * 6 * 4), ("%ymm", 4 * 6 * 2)] {
        let longest = longest_run(&listing, register);
        ensure!(
            longest >= turn,
            "a tile's turn has {turn} multiply-adds on {register}, but at most {longest} run without a jump or a spill"
        );
    }
    let outlined = outlined_intrinsics(&listing);
    ensure!(outlined.is_empty(), "these are called instead of inlined: {outlined:#?}");
    Ok(())
}

/// The most accumulating multiply-adds on `register` between jumps and vector accesses to the stack.
fn longest_run(listing: &str, register: &str) -> usize {
    let (mut run, mut longest) = (0, 0);
    for instruction in listing.lines().filter_map(|line| Some(line.split_once(":\t")?.1)) {
        let is_vector = instruction.contains(register);
        if instruction.starts_with('j') || (is_vector && instruction.contains("(%rsp)")) {
            run = 0;
        } else if is_vector && instruction.starts_with("vfmadd231ps") {
            run += 1;
            longest = longest.max(run);
        }
    }
    longest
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
fn a_jump_or_a_spill_ends_a_run() {
    let add = "  10:\tvfmadd231ps %zmm1,%zmm2,%zmm3\n";
    let around = |between: &str| format!("{add}{add}  20:\t{between}\n{add}");
    let runs = ["add $4,%rax", "jne 10", "vmovups %zmm3,0x40(%rsp)"]
        .map(|between| longest_run(&around(between), "%zmm"));
    assert_eq!(runs, [3, 2, 2]);
}

#[test]
fn an_outlined_intrinsic_is_found() {
    let listing = "0010 <core::core_arch::x86::fma::_mm256_fmadd_ps>:\n  10:\tret\n0020 <tilewise_simd::tile::run>:\n";
    assert_eq!(
        Vec::from_iter(outlined_intrinsics(listing)),
        ["core::core_arch::x86::fma::_mm256_fmadd_ps"]
    );
}
