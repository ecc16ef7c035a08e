//! `cargo xtask adapters`: the workspaces that need candle, which takes minutes to build.

use anyhow::Result;

use crate::peers;
use crate::shell::{Run, adapter, cargo_at};

pub(crate) fn run() -> Result<()> {
    peers::lint()?;
    let candle = |arguments| cargo_at(&adapter("candle"), arguments);
    candle("clippy --locked --all-targets -- -D warnings").run()?;
    candle("test --locked --quiet").run()
}
