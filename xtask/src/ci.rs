//! `cargo xtask ci`: all that can be checked offline, with the workspace's own dependencies.
//!
//! It makes two builds. The tests have the dev profile, with overflow checks. The case runner has the
//! release profile, for the disassembly and for the tests that only hold in optimised code.

use anyhow::Result;

use crate::cpu::Coverage;
use crate::shell::{Run, adapter, cargo, cargo_at, libraries, run_in_pairs};
use crate::{codegen, conform, disassembly};

/// The test targets that check products, which are all that an extension changes. Cargo fails if one
/// of them is renamed.
const OF_PRODUCTS: &str = "--lib --test all --test allocation --test contract --test oracle --test prefixes \
    --test same_bits --test shards --test storages --test trees";

/// The command's tests of templates, downloads, input and tokenizers. They are the same on every
/// tier, so they run only on the best.
const OF_TEXT: [&str; 4] = ["chat::", "hub::", "input::", "tokens::"];

pub(crate) fn run(full: bool) -> Result<()> {
    lint()?;
    let test = |targets: &str| cargo(&format!("test --locked --workspace --quiet {targets}"));
    test("--tests --examples --no-run").run()?;
    let coverage = Coverage::detect()?;
    let mut tests = vec![test("--doc"), conform::optimised_tests("ipu_cycles")];
    for (index, settings) in coverage.settings.iter().enumerate() {
        let mut all =
            test(if settings.is_extension() { OF_PRODUCTS } else { "--tests --examples" });
        if index > 0 {
            all.arg("--").args(OF_TEXT.map(|module| format!("--skip={module}")));
        }
        let costs = settings.has_true_costs().then(|| conform::optimised_tests("costs"));
        for mut command in [all].into_iter().chain(costs) {
            command.envs(settings.variables());
            tests.push(command);
        }
    }
    run_in_pairs(tests)?;
    disassembly::run()?;
    if full {
        let mut sweep = cargo(
            "test --release --package tilewise-simd --test accuracy -- --nocapture --test-threads 1",
        );
        sweep.env("TILEWISE_FULL_SWEEP", "1").run()?;
    }
    eprintln!("{coverage}");
    Ok(())
}

fn lint() -> Result<()> {
    cargo("fmt --all --check").run()?;
    for name in ["candle", "python"] {
        cargo_at(&adapter(name), "fmt --check").run()?;
    }
    codegen::check()?;
    cargo("clippy --locked --workspace --all-targets -- -D warnings").run()?;
    cargo("clippy --locked --no-default-features")
        .args(libraries())
        .args(["--", "-D", "warnings"])
        .run()?;
    cargo("doc --locked --no-deps").args(libraries()).env("RUSTDOCFLAGS", "-D warnings").run()
}
