//! Commands for contributors: `cargo xtask COMMAND`.

mod adapters;
mod bench;
mod ci;
mod codegen;
mod conform;
mod cpu;
mod cross;
mod disassembly;
mod divergence;
mod llama;
mod package;
mod peers;
mod python;
mod release;
mod sanitize;
mod semver;
mod shell;
mod venv;

use std::process::ExitCode;

use anyhow::{Result, bail};

const USAGE: &str = "usage: cargo xtask COMMAND

  ci [--full]        format, lints, docs, the tests on each tier that this CPU has, and disassembly.
                     It needs no network. --full also tries all 2^32 inputs of each maths function
  adapters           lint and test the candle crate, and lint the benchmarks' peers
  bench [FILTER]     the criterion benchmarks
  codegen            refit the polynomials of the vector maths
  conform PATH...    run case files on every tier
  cross              test on emulated CPUs, and build for wasm32
  disassembly        check each of the tile's loops, and that no kernel calls an intrinsic;
                     --arm does so for NEON, and counts its cycles
  divergence         download SmolLM2-135M, and check the accuracy that docs/numerics.md states
  llama [ARGS]       build llama.cpp and the plug-in, and run pytest on them
  package            package every crate, and release and use each alone
  peers [SUITE] ...  race PyTorch, ONNX Runtime, llama.cpp and others; see `peers --help`
  python [ARGS]      build the wheel, install it in a new environment, and run pytest there
  python --oldest    the same with the oldest NumPy, torch and transformers
  release build      build the wheel, the command and the C library into target/dist, and try each
  release publish    publish the crates that crates.io lacks; --dry-run uploads nothing
  sanitize           run the library tests under the address and thread sanitizers, and Miri
  semver REV         compare the public API with an earlier commit";

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match run(&arguments.iter().map(String::as_str).collect::<Vec<_>>()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(arguments: &[&str]) -> Result<()> {
    match arguments {
        ["adapters"] => adapters::run(),
        ["bench", rest @ ..] => bench::run(rest),
        ["ci"] => ci::run(false),
        ["ci", "--full"] => ci::run(true),
        ["codegen"] => codegen::write(),
        ["conform", paths @ ..] if !paths.is_empty() => conform::run(paths),
        ["cross"] => cross::run(),
        ["disassembly"] => disassembly::run(),
        ["disassembly", "--arm"] => disassembly::arm::run(),
        ["divergence"] => divergence::run(),
        ["llama", rest @ ..] => llama::run(rest),
        ["package"] => package::run(),
        ["peers", rest @ ..] => peers::run(rest),
        ["python", rest @ ..] => python::run(rest),
        ["release", "build"] => release::build(),
        ["release", "publish"] => release::publish(false),
        ["release", "publish", "--dry-run"] => release::publish(true),
        ["sanitize"] => sanitize::run(),
        ["semver", revision] => semver::run(revision),
        _ => bail!(USAGE),
    }
}
