//! `cargo xtask cross`: the library tests on emulated CPUs, NEON's disassembly, and a build for wasm32.
//!
//! It needs x86-64 Linux with qemu-user and an aarch64 linker, and a toolchain on the path that has
//! the two extra targets.

use anyhow::{Context, Result};

use crate::disassembly::arm;
use crate::shell::{Run, cargo, libraries, target_dir};

/// QEMU's name for a CPU, and the best tier that it can run.
const X86_CPUS: [(&str, &str); 3] =
    [("Nehalem", "portable"), ("Haswell", "avx2"), ("Haswell,-fma", "portable")];

pub(crate) fn run() -> Result<()> {
    let in_own_folder = |arguments: &str| {
        let mut command = cargo(arguments);
        command
            .args(libraries())
            .arg("--locked")
            .env("CARGO_TARGET_DIR", target_dir().join("cross"))
            // Emulated arithmetic is some thirty times slower.
            .env("TILEWISE_EMULATED", "1")
            .env_remove("TILEWISE_TIER");
        command
    };
    let needs = "see \"Other CPUs\" in docs/contributing.md for what this needs";
    in_own_folder("build --target wasm32-unknown-unknown").run().context(needs)?;
    in_own_folder(
        "test --tests --quiet --package tilewise-conform --target aarch64-unknown-linux-gnu",
    )
    .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc")
    .env(
        "CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER",
        "qemu-aarch64 -cpu max -L /usr/aarch64-linux-gnu",
    )
    .run()
    .context(needs)?;
    arm::run()?;
    for (cpu, tier) in X86_CPUS {
        in_own_folder("test --tests --quiet --package tilewise-conform")
            .env(
                "CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER",
                format!("qemu-x86_64 -cpu {cpu},check=off"),
            )
            .env("TILEWISE_EXPECT_TIER", tier)
            .run()
            .context(needs)?;
    }
    Ok(())
}
