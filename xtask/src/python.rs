//! `cargo xtask python`: tests the Python package as users get it, from a wheel.

use std::env::consts::EXE_SUFFIX;
use std::fs;

use anyhow::{Context, Result, ensure};

use crate::shell::{Run, adapter, cargo_at, command, target_dir};

/// With `--oldest` first, it tests against the oldest NumPy, torch and transformers that we support.
pub(crate) fn run(arguments: &[&str]) -> Result<()> {
    let (requirements, pytest_arguments) = match arguments {
        ["--oldest", rest @ ..] => ("tests/requirements-oldest.txt", rest),
        _ => ("tests/requirements.txt", arguments),
    };
    let package = adapter("python");
    cargo_at(&package, "clippy --locked --all-targets -- -D warnings").run()?;

    let outside = tempfile::tempdir()?;
    let outside = outside.path();
    let (system_python, programs) =
        if cfg!(windows) { ("python", "Scripts") } else { ("python3", "bin") };
    command(system_python).args(["-m", "venv"]).arg(outside.join("env")).run()?;
    let python = |arguments: &str| {
        let mut python =
            command(outside.join("env").join(programs).join(format!("python{EXE_SUFFIX}")));
        python.current_dir(outside).args(arguments.split(' '));
        python
    };

    let mut build = python("-m pip wheel --quiet --wheel-dir wheels");
    build.arg(&package).env("CARGO_TARGET_DIR", target_dir().join("wheel")).run()?;
    let wheel = fs::read_dir(outside.join("wheels"))?.next().context("pip built no wheel")??.path();
    ensure!(wheel.to_string_lossy().contains("-abi3-"), "{} is not an abi3 wheel", wheel.display());
    python("-m pip install --quiet --no-index").arg(wheel).run()?;
    // Nothing else is installed yet.
    python("-c").arg("import tilewise; print(tilewise.simd_tier())").run()?;

    let requirements = package.join(requirements);
    python("-m pip install --quiet --no-compile --requirement").arg(requirements).run()?;
    python("-m pytest --quiet -p no:cacheprovider")
        .arg(package.join("tests"))
        .args(pytest_arguments)
        .run()
}
