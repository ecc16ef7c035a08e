//! The same checks for the NEON tier, which is cross-compiled, and a model's count of its cycles.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};

use super::listing::{Function, disassemble, functions};
use super::{Loop, LoopKind, UNROLL, check_loops, is_tile, outlined_intrinsics};
use crate::shell::{Run, cargo, command, target_dir};

const TARGET: &str = "aarch64-unknown-linux-gnu";
const FULL_TILE: usize = UNROLL * 6 * 4;
/// Cores that llvm-mca has a model of, and the vector multiply-adds that each starts in a cycle.
const CORES: [(&str, usize); 3] = [("neoverse-n1", 2), ("neoverse-v1", 4), ("neoverse-v2", 4)];
const CORES_WITH_I8MM: [&str; 2] = ["neoverse-v1", "neoverse-v2"];
/// Older releases lack these cores, or count them by another's model.
const OLDEST_MCA: u32 = 17;

pub(crate) fn run() -> Result<()> {
    let folder = target_dir().join("cross");
    cargo("build --locked --release --package tilewise-tile --all-features --target")
        .args([TARGET, "--target-dir"])
        .arg(&folder)
        .run()?;
    let library = folder.join(TARGET).join("release/libtilewise_tile.rlib");
    let listing = disassemble("aarch64-linux-gnu-objdump", &library)?;
    let functions = functions(&listing);
    let outlined = outlined_intrinsics(&functions);
    ensure!(outlined.is_empty(), "these are called instead of inlined: {outlined:#?}");

    let mut loops = 0;
    let mut full_tiles = Vec::new();
    for function in functions.iter().filter(|it| it.name.contains("::on::neon") && is_tile(it)) {
        loops += check_loops(function, describe)?.len();
        let is_full =
            |body: &Vec<&str>| body.iter().filter(|text| is_by_lane(text)).count() == FULL_TILE;
        full_tiles.extend(function.inner_loops().into_iter().filter(is_full));
    }
    let shortest = full_tiles.iter().min_by_key(|body| body.len());
    let body =
        shortest.with_context(|| format!("no loop has {FULL_TILE} multiply-adds by lane"))?;
    eprintln!("{loops} loops of the NEON tile are as written");

    if mca_release().is_none_or(|release| release < OLDEST_MCA) {
        eprintln!("the cycles are not counted: that needs llvm-mca, of LLVM {OLDEST_MCA} or later");
        return Ok(());
    }
    for (core, per_cycle) in CORES {
        let cycles = cycles_of(body, core)?;
        eprintln!("{core}: {cycles:.1} cycles, where {} is the least", FULL_TILE / per_cycle);
    }
    // Each instruction, its entry point, and the multiply-adds that it does.
    for (instruction, entry, products) in [("sdot", "::on::sdot", 16), ("usmmla", "::on::i8mm", 32)]
    {
        let count =
            |body: &[&str]| body.iter().filter(|text| text.starts_with(instruction)).count();
        let loops =
            functions.iter().filter(|it| it.name.contains(entry)).flat_map(Function::inner_loops);
        let densest =
            loops.filter(|body| count(body) > 0).min_by_key(|body| 1000 * body.len() / count(body));
        let body = densest.with_context(|| format!("no loop has {instruction}"))?;
        for core in CORES_WITH_I8MM {
            let rate = (count(&body) * products) as f64 / cycles_of(&body, core)?;
            eprintln!(
                "{core}: {rate:.1} multiply-adds a cycle in the best loop of block weights on {instruction}"
            );
        }
    }
    Ok(())
}

/// llvm-mca's count for one iteration of a loop.
fn cycles_of(body: &[&str], core: &str) -> Result<f64> {
    let source = target_dir().join("cross/loop.s");
    // objdump's form of a branch's target is not one that an assembler reads.
    let straight = body.iter().filter(|text| !text.ends_with('>'));
    std::fs::write(&source, Vec::from_iter(straight.copied()).join("\n"))?;
    let mut mca = command("llvm-mca");
    mca.args(["--mtriple=aarch64", "--iterations=1000", &format!("--mcpu={core}")]);
    let report = mca.arg(&source).read()?;
    let cycles = report.lines().find_map(|line| line.strip_prefix("Total Cycles:"));
    Ok(cycles.context("llvm-mca gives no total")?.trim().parse::<f64>()? / 1000.0)
}

fn mca_release() -> Option<u32> {
    let banner = command("llvm-mca").arg("--version").read().ok()?;
    let (_, version) = banner.split_once("LLVM version ")?;
    version.split('.').next()?.parse().ok()
}

fn is_by_lane(instruction: &str) -> bool {
    instruction.starts_with("fmla") && instruction.ends_with(']')
}

fn describe(body: &[&str]) -> Option<Loop> {
    let count = |is_counted: fn(&str) -> bool| body.iter().filter(|text| is_counted(text)).count();
    let products = Vec::from_iter(body.iter().filter(|text| text.starts_with("fmla")));
    let masks = count(|text| text.starts_with("and\tv")) > 0;
    (!products.is_empty()).then(|| Loop {
        register: "v",
        kind: if masks { LoopKind::Dequantizing } else { LoopKind::Floats },
        products: products.len(),
        accumulators: BTreeSet::from_iter(products.iter().map(|text| text.split(',').next())).len(),
        spills: count(|text| {
            text.contains("\tq") && (text.contains("[sp") || text.contains("[x29"))
        }),
        calls: count(|text| text.starts_with("bl")),
    })
}
