//! A user's program, outside the workspace.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::shell::{cargo, target_dir};

/// Cargo in `folder`, with one build folder for all such programs.
pub(super) fn cargo_in(folder: &Path, arguments: &str) -> Command {
    let mut command = cargo(arguments);
    command.current_dir(folder).env("CARGO_TARGET_DIR", target_dir().join("standalone"));
    command
}

/// The first example in a crate's README, as a program.
pub(super) fn first_example(folder: &Path) -> Result<String> {
    let readme = fs::read_to_string(folder.join("README.md"))?;
    let lines: Vec<&str> = readme
        .lines()
        .skip_while(|line| *line != "```rust")
        .skip(1)
        .take_while(|line| *line != "```")
        .collect();
    ensure!(!lines.is_empty(), "{} has no example in its README", folder.display());
    let code = lines.join("\n");
    Ok(if code.contains("fn main") { code } else { format!("fn main() {{\n{code}\n}}\n") })
}

pub(super) fn write_program(folder: &Path, dependency: &str, main: &str) -> Result<()> {
    fs::create_dir_all(folder.join("src"))?;
    fs::write(
        folder.join("Cargo.toml"),
        format!(
            "[package]\nname = \"user\"\nedition = \"2024\"\n\n[dependencies]\n{dependency}\n\n[workspace]\n"
        ),
    )?;
    Ok(fs::write(folder.join("src/main.rs"), main)?)
}
