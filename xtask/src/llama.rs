//! `cargo xtask llama`: builds two versions of llama.cpp and the plug-in for each, and tests them.

use anyhow::Result;

use crate::shell::{Run, adapter, command, target_dir};

pub(crate) fn run(pytest_arguments: &[&str]) -> Result<()> {
    let (work, tests) = (target_dir().join("llama"), adapter("llama-cpp").join("tests"));
    command("python3").args(["-m", "venv"]).arg(work.join("env")).run()?;
    // CMake and Ninja are installed there too.
    let programs = work.join("env/bin");
    let inherited = std::env::var_os("PATH").unwrap_or_default();
    let path = std::env::join_paths(
        [programs.clone()].into_iter().chain(std::env::split_paths(&inherited)),
    )?;
    let python = |arguments: &str| {
        let mut python = command(programs.join("python"));
        python.current_dir(&tests).args(arguments.split(' '));
        python
            .env("PATH", &path)
            .env("TILEWISE_LLAMA_WORK", &work)
            .env("CARGO_TARGET_DIR", target_dir());
        python
    };
    python("-m pip install --quiet --requirement requirements.txt").run()?;
    python("-m pytest --quiet --tb=short -rP --show-capture=stdout -p no:cacheprovider")
        .args(pytest_arguments)
        .run()
}
