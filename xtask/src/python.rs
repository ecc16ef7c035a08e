//! `cargo xtask python`: tests the Python package as users get it, from a wheel.

use anyhow::Result;

use crate::shell::{Run, adapter, cargo_at};
use crate::venv::Venv;

/// With `--oldest` first, it tests against the oldest NumPy, torch and transformers that we support.
pub(crate) fn run(arguments: &[&str]) -> Result<()> {
    let (requirements, pytest_arguments) = match arguments {
        ["--oldest", rest @ ..] => ("tests/requirements-oldest.txt", rest),
        _ => ("tests/requirements.txt", arguments),
    };
    let package = adapter("python");
    cargo_at(&package, "clippy --locked --all-targets -- -D warnings").run()?;

    let venv = Venv::new()?;
    venv.install_our_wheel(&venv.path().join("wheels"))?;
    let mut install = venv.program("python", "-m pip install --quiet --no-compile --requirement");
    install.arg(package.join(requirements)).run()?;
    let mut pytest = venv.program("python", "-m pytest --quiet -p no:cacheprovider");
    pytest.arg(package.join("tests")).args(pytest_arguments).run()
}
