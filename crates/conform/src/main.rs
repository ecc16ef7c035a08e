//! Runs case files through the public API, on the current tier.
//!
//! It prints `ok NAME` or `FAILED NAME`, a tab and the reason, for each case. `cargo xtask conform` runs it once for
//! each tier and adds up the lines. `docs/contributing.md` describes the format.
#![forbid(unsafe_code)]

mod attention;
mod blocks;
mod case;
mod ipu;
mod primitives;
mod recurrent;
mod reduce;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use case::Case;

fn main() -> Result<()> {
    println!("tier {}", tilewise_primitives::simd_tier());
    let report = &mut |name: &str, outcome: Result<()>| match outcome {
        Ok(()) => println!("ok {name}"),
        Err(error) => println!("FAILED {name}\t{error:#}"),
    };
    std::env::args_os().skip(1).try_for_each(|path| visit(Path::new(&path), report))
}

/// Runs the cases in a file or a folder, and calls `report` with the name and the outcome of each.
fn visit(path: &Path, report: &mut dyn FnMut(&str, Result<()>)) -> Result<()> {
    ensure!(path.exists(), "{} does not exist", path.display());
    let name = path.display().to_string();
    if path.is_dir() {
        let mut entries = path
            .read_dir()?
            .map(|entry| Ok(entry?.path()))
            .collect::<Result<Vec<PathBuf>>>()
            .context(name)?;
        entries.sort();
        // Model outputs and notes lie beside the cases.
        let is_case = |path: &&PathBuf| {
            !path.ends_with("models")
                && path.extension().is_none_or(|end| end != "md" && end != "jsonl")
        };
        return entries.iter().filter(is_case).try_for_each(|path| visit(path, report));
    }
    if path.extension().is_some_and(|end| end == "json") {
        let entries: Vec<serde_json::Value> =
            serde_json::from_slice(&std::fs::read(path)?).context(name.clone())?;
        for (number, entry) in (1..).zip(entries) {
            let outcome = catching_panics(|| serde_json::from_value::<ipu::Case>(entry)?.run());
            report(&format!("{name} entry {number}"), outcome);
        }
    } else {
        report(&name, catching_panics(|| run(&Case::read(path)?)));
    }
    Ok(())
}

fn catching_panics(case: impl FnOnce() -> Result<()>) -> Result<()> {
    catch_unwind(AssertUnwindSafe(case)).unwrap_or_else(|_| Err(anyhow!("panicked")))
}

fn run(case: &Case) -> Result<()> {
    match &*case.op {
        "attention" => attention::run(case),
        "reduce" => reduce::run(case),
        "gemm" => primitives::gemm(case),
        "dequantize" => blocks::dequantize(case),
        "block_gemm" => blocks::gemm(case),
        "map" => primitives::map(case),
        "softmax" | "log_softmax" => primitives::softmax(case),
        "layer_norm" | "rms_norm" => primitives::norm(case),
        "linear_attention" => recurrent::linear_attention(case),
        "causal_conv" => recurrent::causal_conv(case),
        "transpose" => primitives::transpose(case),
        other => bail!("unknown operation {other}"),
    }?;
    case.check_all_used()
}

/// The cases in `cases/`, whose results come from other implementations.
#[cfg(test)]
mod tests {
    use tilewise_primitives::BlockFormat;

    use super::*;

    /// Runs the cases at a path, which must all pass, and counts them.
    fn count_passing(path: &str) -> usize {
        let mut count = 0;
        let report = &mut |name: &str, outcome: Result<()>| {
            outcome.unwrap_or_else(|error| panic!("{name}: {error:#}"));
            count += 1;
        };
        visit(&Path::new(env!("CARGO_MANIFEST_DIR")).join("cases").join(path), report).unwrap();
        count
    }

    #[test]
    fn every_block_format_means_what_it_does_in_ggml() {
        for format in BlockFormat::ALL.iter().map(|format| format.to_string().to_lowercase()) {
            for kind in ["bits", "exact", "outliers"] {
                assert_eq!(count_passing(&format!("blocks/{format}_{kind}.safetensors")), 1);
            }
        }
    }

    #[test]
    fn the_recurrences_are_those_of_transformers() {
        assert_eq!(count_passing("recurrent"), 7);
    }

    #[test]
    fn the_ipu_vertices_match_the_originals() {
        assert_eq!(count_passing("ipu-vertices.json"), 139);
    }
}
