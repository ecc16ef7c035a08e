//! Checks that every intrinsic was inlined, and that each of the tile's loops is as it was written.
//!
//! Either slip still gives the right answer. A kernel that loses its target features runs at a tenth
//! of the speed, because each intrinsic becomes a call.

mod listing;

use anyhow::{Result, ensure};
use listing::{Function, disassemble, functions};

use crate::conform;
use crate::shell::{Run, cargo, target_dir};

/// The rows of B in one iteration of the tile's inner loop.
const UNROLL: usize = 4;

pub(crate) fn run() -> Result<()> {
    if !cfg!(all(target_arch = "x86_64", target_os = "linux")) {
        eprintln!("the disassembly is checked on x86-64 Linux only");
        return Ok(());
    }
    let program = disassemble(&conform::build()?)?;
    let outlined = outlined_intrinsics(&functions(&program));
    ensure!(outlined.is_empty(), "these are called instead of inlined: {outlined:#?}");

    // In this library, every loop with multiply-adds is one of the tile's.
    cargo("build --locked --release --package tilewise-tile").run()?;
    let tile = disassemble(&target_dir().join("release/libtilewise_tile.rlib"))?;
    let mut loops = Vec::new();
    for function in functions(&tile) {
        loops.extend(check_loops(&function)?);
    }
    // A full tile is six rows, by four vectors or by two.
    for (register, full) in [("%zmm", UNROLL * 6 * 4), ("%ymm", UNROLL * 6 * 2)] {
        ensure!(loops.contains(&(register, full)), "no loop has a full tile on {register}");
    }
    eprintln!("{} loops of the tile are as written", loops.len());
    Ok(())
}

/// Checks that no loop calls or spills, and that each is unrolled or is the remainder of one that
/// is. Returns the register and the count of each loop's multiply-adds.
fn check_loops(function: &Function<'_>) -> Result<Vec<(&'static str, usize)>> {
    let mut loops = Vec::new();
    for body in function.inner_loops() {
        let products = Vec::from_iter(body.iter().filter(|text| is_multiply_add(text)));
        let on = |register: &&str| products.iter().any(|text| text.contains(register));
        let Some(register) = ["%zmm", "%ymm"].into_iter().find(on) else { continue };
        let is_spill = |text: &str| text.contains(register) && text.contains("(%rsp)");
        let slip = body.iter().find(|text| text.starts_with("call") || is_spill(text));
        ensure!(
            slip.is_none(),
            "a loop of {} multiply-adds in {} has {slip:?}",
            products.len(),
            function.name
        );
        loops.push((register, products.len()));
    }
    for &(register, count) in &loops {
        let is_remainder = loops.contains(&(register, count * UNROLL));
        ensure!(
            is_remainder || (count % UNROLL == 0 && loops.contains(&(register, count / UNROLL))),
            "a loop of {count} multiply-adds on {register} in {} is not unrolled",
            function.name
        );
    }
    Ok(loops)
}

fn is_multiply_add(instruction: &str) -> bool {
    ["vfmadd", "vpmaddwd", "vpdpwssd"].iter().any(|name| instruction.contains(name))
}

/// An intrinsic has a body of its own only if something calls it.
fn outlined_intrinsics<'a>(functions: &[Function<'a>]) -> Vec<&'a str> {
    let names = functions.iter().map(|function| function.name);
    names.filter(|name| name.contains("core_arch") && name.contains("::_mm")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks a function whose loops each have so many multiply-adds, and one more instruction.
    fn check(loops: &[(usize, &str)]) -> Result<usize> {
        let mut listing = String::from("0000 <kernel>:\n");
        for (index, (count, extra)) in loops.iter().enumerate() {
            listing += &format!("  {index}0:\t{extra}\n");
            listing += &format!("  {index}1:\tvfmadd231ps %zmm1,%zmm2,%zmm3\n").repeat(*count);
            listing += &format!("  {index}2:\tjne    {index}0 <kernel+0x10>\n");
        }
        Ok(check_loops(&functions(&listing)[0])?.len())
    }

    #[test]
    fn one_good_loop_does_not_hide_a_bad_one() {
        let good = [(96, "nop"), (24, "nop")];
        assert_eq!(check(&good).unwrap(), 2);
        for bad in [
            [(20, "nop"), (20, "nop")],
            [(80, "vmovups %zmm3,0x40(%rsp)"), (20, "nop")],
            [(80, "call   5 <widen>"), (20, "nop")],
        ] {
            assert!(check(&[good, bad].concat()).is_err(), "{bad:?}");
        }
    }

    #[test]
    fn an_outlined_intrinsic_is_found() {
        let name = "core::core_arch::x86::fma::_mm256_fmadd_ps";
        let listing = format!("0010 <{name}>:\n  10:\tret\n0020 <tilewise_tile::run>:\n");
        assert_eq!(outlined_intrinsics(&functions(&listing)), [name]);
    }
}
