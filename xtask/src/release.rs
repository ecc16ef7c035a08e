//! `cargo xtask release`: the steps of `.github/workflows/release.yml`.

use std::env::consts::{ARCH, EXE_SUFFIX, OS};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result};

use crate::shell::{CANDLE, LIBRARIES, Run, adapter, cargo, command, root, target_dir, version_of};
use crate::venv::Venv;

const LICENCES: [&str; 2] = ["LICENSE-MIT", "LICENSE-APACHE"];
const C_LIBRARIES: &[&str] = cfg_select! {
    windows => &["tilewise_c.dll", "tilewise_c.dll.lib", "tilewise_c.lib"],
    target_os = "macos" => &["libtilewise_c.dylib", "libtilewise_c.a"],
    _ => &["libtilewise_c.so", "libtilewise_c.a"],
};

/// Builds the wheel, the command and the C library for this system into `target/dist`. Each is then
/// installed outside the checkout, and run.
pub(crate) fn build() -> Result<()> {
    let dist = target_dir().join("dist");
    if dist.exists() {
        fs::remove_dir_all(&dist)?;
    }
    let venv = Venv::new()?;
    venv.install_our_wheel(&dist.join("python"))?;
    venv.program("python", "-m pip install --quiet numpy").run()?;
    let program = "import numpy, tilewise; ones = numpy.ones((2, 32), 'f'); \
        assert abs(tilewise.Linear(ones, weights='q8_0')(ones) - 32).max() < 0.1";
    venv.program("python", "-c").arg(program).run()?;

    let built = target_dir().join("release");
    cargo("build --locked --release --package tilewise").run()?;
    let binary = format!("tilewise{EXE_SUFFIX}");
    let unpacked = archive("tilewise", "cli", &[built.join(&binary)], &dist, venv.path())?;
    let model = root().join("crates/cli/tests/binary/reference/llama3_96_q4_k_m.gguf");
    command(unpacked.join(binary))
        .args(["generate", "Hello", "--max-tokens", "4", "--model"])
        .arg(model)
        .run()?;

    cargo("build --locked --release --package tilewise-capi").run()?;
    let mut files: Vec<PathBuf> = C_LIBRARIES.iter().map(|name| built.join(name)).collect();
    files.extend(
        ["include/tilewise.h", "examples/layer.c"]
            .map(|name| root().join("crates/capi").join(name)),
    );
    run_c_example(&archive("tilewise-capi", "capi", &files, &dist, venv.path())?)
}

/// Writes a package's archive to `dist`, and returns the folder that it unpacks to in `outside`.
fn archive(
    package: &str,
    folder: &str,
    files: &[PathBuf],
    dist: &Path,
    outside: &Path,
) -> Result<PathBuf> {
    let name = format!("{package}-{}-{ARCH}-{OS}", version_of(package)?);
    let staging = tempfile::tempdir()?;
    fs::create_dir(staging.path().join(&name))?;
    let texts = LICENCES
        .iter()
        .chain(&["README.md"])
        .map(|text| root().join("crates").join(folder).join(text));
    for file in files.iter().cloned().chain(texts) {
        let copy = staging.path().join(&name).join(file.file_name().context("a file has a name")?);
        fs::copy(&file, copy).with_context(|| format!("cannot copy {}", file.display()))?;
    }
    // GNU tar would take the drive in a Windows path for a host, so the archive is named from its folder.
    let tar = |action: &str, folder: &Path| {
        command("tar")
            .current_dir(dist)
            .args([action, &format!("{name}.tar.gz"), "-C"])
            .arg(folder)
            .arg(&name)
            .run()
    };
    tar("-czf", staging.path())?;
    tar("-xzf", outside)?;
    Ok(outside.join(name))
}

fn run_c_example(folder: &Path) -> Result<()> {
    let (compiler, libraries) = match cfg!(windows) {
        true => ("clang", ["tilewise_c.dll.lib"].as_slice()),
        false => ("cc", ["libtilewise_c.a", "-pthread", "-lm", "-ldl"].as_slice()),
    };
    let program = folder.join(format!("layer{EXE_SUFFIX}"));
    command(compiler)
        .current_dir(folder)
        .args(["-I.", "layer.c"])
        .args(libraries)
        .arg("-o")
        .arg(&program)
        .run()?;
    command(program).run()
}

/// Publishes each crate whose version crates.io lacks, after those that it depends on. So a run that
/// failed halfway can be repeated.
pub(crate) fn publish(is_dry_run: bool) -> Result<()> {
    let publish = || {
        let trial = if is_dry_run { "--dry-run --allow-dirty" } else { "" };
        // `cargo xtask package` has built each package alone.
        cargo(&format!("publish --registry crates-io --no-verify {trial}"))
    };
    let names = LIBRARIES.iter().chain(&["capi"]).map(|name| format!("tilewise-{name}"));
    let mut packages = Vec::new();
    for name in names.chain(["tilewise".to_owned()]) {
        if !is_published(&name)? {
            packages.push(format!("--package={name}"));
        }
    }
    if !packages.is_empty() {
        // Cargo orders them, and waits for each to appear in the index.
        publish().args(&packages).run()?;
    }
    if is_dry_run && !packages.is_empty() {
        eprintln!(
            "{CANDLE} is left out of a dry run, since it may need the crates above from the registry"
        );
    } else if !is_published(CANDLE)? {
        publish().current_dir(adapter("candle")).run()?;
    }
    Ok(())
}

fn is_published(package: &str) -> Result<bool> {
    let mut info = cargo("info --quiet --registry crates-io");
    info.arg(format!("{package}@{}", version_of(package)?))
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    Ok(info.status()?.success())
}
