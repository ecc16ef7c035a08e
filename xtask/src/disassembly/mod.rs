//! Checks that every intrinsic was inlined, and that each of the tile's loops is as it was written.
//!
//! Either slip still gives the right answer. A kernel that loses its target features runs at a tenth
//! of the speed, because each intrinsic becomes a call.

pub(crate) mod arm;
mod listing;

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use listing::{Function, disassemble, functions};

use crate::conform;

/// The rows of B in one iteration of the tile's inner loop.
const UNROLL: usize = 4;

pub(crate) fn run() -> Result<()> {
    if !cfg!(all(target_arch = "x86_64", target_os = "linux")) {
        eprintln!("the disassembly is checked on x86-64 Linux only");
        return Ok(());
    }
    let listing = disassemble("objdump", &conform::build()?)?;
    let outlined = outlined_intrinsics(&functions(&listing));
    ensure!(outlined.is_empty(), "these are called instead of inlined: {outlined:#?}");

    let listing = disassemble("objdump", &conform::library("tilewise_tile")?)?;
    let mut loops = Vec::new();
    for function in functions(&listing).iter().filter(|function| is_tile(function)) {
        loops.extend(check_loops(function, Loop::on_x86)?);
    }
    // A full tile is six rows, by four vectors or by two, and a group of block weights eight quads.
    for (register, vectors) in [("%zmm", 4), ("%ymm", 2)] {
        for products in [UNROLL * 6 * vectors, 8 * 6 * vectors] {
            let found = loops.iter().any(|it| (it.register, it.products) == (register, products));
            ensure!(found, "no loop has {products} multiply-adds on {register}");
        }
    }
    eprintln!("{} loops of the tiles are as written", loops.len());
    Ok(())
}

/// In `tilewise_tile`, only the Hadamard rotation and the rounding of activations have multiply-adds
/// that are not a register tile's.
fn is_tile(function: &Function<'_>) -> bool {
    !["::rotation::", "::rounding::"].iter().any(|module| function.name.contains(module))
}

/// An inner loop that multiplies vectors.
#[derive(Debug)]
struct Loop {
    register: &'static str,
    kind: LoopKind,
    products: usize,
    /// The registers that they are added to.
    accumulators: usize,
    /// The vectors that it loads from the stack or stores there.
    spills: usize,
    calls: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum LoopKind {
    Floats,
    /// One row of floats in several streams, whose accumulators are stored after each iteration.
    Streams,
    Pairs,
    /// Block weights, times rounded activations.
    Quads,
    /// Block weights, their integer sums or a 4-bit cache, on their way to floats.
    Dequantizing,
}

impl Loop {
    fn on_x86(body: &[&str]) -> Option<Self> {
        let named = |names: &[&str]| {
            Vec::from_iter(body.iter().filter(|text| names.iter().any(|name| text.contains(name))))
        };
        let masks = !named(&["vpand", "vandps", "vpternlog", "vpsr"]).is_empty();
        let converts = !named(&["vcvtdq2ps"]).is_empty();
        let (kind, products) = [
            (LoopKind::Quads, named(&["vpdpbusd", "vpmaddubsw"])),
            (
                if converts { LoopKind::Dequantizing } else { LoopKind::Pairs },
                named(&["vpdpwssd", "vpmaddwd"]),
            ),
            (LoopKind::Floats, named(&["vdpbf16ps"])),
            (if masks { LoopKind::Dequantizing } else { LoopKind::Floats }, named(&["vfmadd"])),
        ]
        .into_iter()
        .find(|(_, products)| !products.is_empty())?;
        let register = ["%zmm", "%ymm"].into_iter().find(|name| products[0].contains(name))?;
        let stores = named(&["vmov"]).iter().filter(|text| text.ends_with(')')).count();
        let is_stream = kind == LoopKind::Floats && stores * UNROLL == products.len();
        let spills = named(&["(%rsp)"]).iter().filter(|text| text.contains(register)).count();
        Some(Self {
            register,
            kind: if is_stream { LoopKind::Streams } else { kind },
            products: products.len(),
            accumulators: BTreeSet::from_iter(products.iter().map(|text| text.rsplit(',').next()))
                .len(),
            spills,
            calls: named(&["call"]).len(),
        })
    }

    /// A rolled loop adds to each sum once. This tells it from one of constant depth, which has no
    /// remainder either.
    fn revisits_accumulators(&self) -> bool {
        self.kind == LoopKind::Floats && self.products > self.accumulators
    }

    /// Floats fit the registers. The tallest integer tiles need a few more than there are, and are
    /// still faster than narrower ones.
    fn spills_too_much(&self) -> bool {
        match self.kind {
            LoopKind::Floats | LoopKind::Streams => self.spills > 0,
            // Without VNNI a result may need three sums, of which most then stay in memory.
            LoopKind::Quads => 2 * self.spills > 3 * self.products,
            LoopKind::Pairs => 3 * self.spills > self.products,
            LoopKind::Dequantizing => self.spills > self.products,
        }
    }
}

/// Checks that each loop is unrolled, with no call and few spills, or is the remainder of such a one.
fn check_loops(
    function: &Function<'_>,
    describe: fn(&[&str]) -> Option<Loop>,
) -> Result<Vec<Loop>> {
    let loops = Vec::from_iter(function.inner_loops().iter().filter_map(|body| describe(body)));
    let has = |products: usize| loops.iter().any(|other| other.products == products);
    for this in &loops {
        let (is_unrolled, is_remainder) = match this.kind {
            LoopKind::Floats | LoopKind::Pairs => (
                this.products % UNROLL == 0
                    && (has(this.products / UNROLL) || this.revisits_accumulators()),
                has(this.products * UNROLL),
            ),
            LoopKind::Quads => (this.products % 16 == 0, false),
            LoopKind::Streams | LoopKind::Dequantizing => (true, false),
        };
        let is_good = is_unrolled && !this.spills_too_much();
        ensure!(this.calls == 0 && (is_good || is_remainder), "{} has {this:?}", function.name);
    }
    Ok(loops)
}

/// An intrinsic has a body of its own only if something calls it.
fn outlined_intrinsics<'a>(functions: &[Function<'a>]) -> Vec<&'a str> {
    let names = functions.iter().map(|function| function.name);
    names
        .filter(|name| {
            name.contains("core_arch") && (name.contains("::_mm") || name.contains("neon"))
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks a function whose loops each have so many multiply-adds, and one more instruction.
    fn check(loops: &[(usize, &str)]) -> Result<usize> {
        let mut listing = String::from("0000 <kernel>:\n");
        for (index, (count, extra)) in loops.iter().enumerate() {
            listing += &format!("  {index}0:\t{extra}\n");
            for sum in (0..24).cycle().take(*count) {
                listing += &format!("  {index}1:\tvfmadd231ps %zmm30,%zmm31,%zmm{sum}\n");
            }
            listing += &format!("  {index}2:\tjne    {index}0 <kernel+0x10>\n");
        }
        Ok(check_loops(&functions(&listing)[0], Loop::on_x86)?.len())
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
    fn a_loop_without_a_remainder_must_still_be_unrolled() {
        assert_eq!(check(&[(96, "nop")]).unwrap(), 1);
        assert!(check(&[(24, "nop")]).is_err());
    }

    #[test]
    fn an_outlined_intrinsic_is_found() {
        let name = "core::core_arch::x86::fma::_mm256_fmadd_ps";
        let listing = format!("0010 <{name}>:\n  10:\tret\n0020 <tilewise_tile::run>:\n");
        assert_eq!(outlined_intrinsics(&functions(&listing)), [name]);
    }
}
