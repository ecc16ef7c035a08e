//! A new virtual environment of Python, outside the checkout.

use std::env::consts::EXE_SUFFIX;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::shell::{Run, adapter, command, target_dir};

pub(crate) struct Venv(TempDir);

impl Venv {
    pub(crate) fn new() -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let python = if cfg!(windows) { "python" } else { "python3" };
        command(python).args(["-m", "venv"]).arg(folder.path().join("env")).run()?;
        Ok(Self(folder))
    }

    /// One of its programs, with arguments that are split at spaces.
    pub(crate) fn program(&self, name: &str, arguments: &str) -> Command {
        let programs =
            self.0.path().join("env").join(if cfg!(windows) { "Scripts" } else { "bin" });
        let mut program = command(programs.join(format!("{name}{EXE_SUFFIX}")));
        program.current_dir(self.0.path()).args(arguments.split(' '));
        program
    }

    pub(crate) fn path(&self) -> &Path {
        self.0.path()
    }

    /// Builds the wheel and the source package into `out`, and installs the wheel.
    pub(crate) fn install_our_wheel(&self, out: &Path) -> Result<()> {
        self.program("python", "-m pip install --quiet maturin>=1.9.4,<2").run()?;
        for arguments in ["build --release --locked --quiet --out", "sdist --out"] {
            let mut maturin = self.program("maturin", arguments);
            maturin.arg(out).current_dir(adapter("python"));
            maturin.env("CARGO_TARGET_DIR", target_dir().join("wheel")).run()?;
        }
        let files = fs::read_dir(out)?.map(|file| Ok(file?.path()));
        let files = files.collect::<Result<Vec<PathBuf>>>()?;
        let wheel = files.iter().find(|file| file.extension().is_some_and(|end| end == "whl"));
        let wheel = wheel.context("maturin built no wheel")?;
        ensure!(
            wheel.to_string_lossy().contains("-abi3-"),
            "{} is not an abi3 wheel",
            wheel.display()
        );
        self.program("python", "-m pip install --quiet --no-index").arg(wheel).run()?;
        // It must import with no other package.
        self.program("python", "-c").arg("import tilewise; print(tilewise.simd_tier())").run()
    }
}
