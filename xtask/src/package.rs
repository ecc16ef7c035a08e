//! `cargo xtask package`: proves that each crate stands alone. It publishes nothing.

use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::shell::{LIBRARIES, Run, cargo, command, libraries, root, target_dir};

pub(crate) fn run() -> Result<()> {
    let outside = tempfile::tempdir()?;
    let (outside, built) = (outside.path(), target_dir().join("standalone"));
    let cargo_in = |folder: &Path, arguments: &str| -> Command {
        let mut command = cargo(arguments);
        command.current_dir(folder).env("CARGO_TARGET_DIR", &built);
        command
    };

    // Cargo orders the crates by their dependencies. They are built below, as a user would.
    cargo("package --allow-dirty --no-verify --package tilewise").args(libraries()).run()?;
    let names = LIBRARIES.map(|name| format!("tilewise-{name}"));
    let mut patches = String::from("[patch.crates-io]\n");
    for name in names.iter().map(String::as_str).chain(["tilewise"]) {
        unpack(name, outside)?;
        writeln!(patches, "{name} = {{ path = {:?} }}", outside.join(name))?;
    }
    fs::create_dir(outside.join(".cargo"))?;
    fs::write(outside.join(".cargo/config.toml"), patches)?;
    for name in &names {
        let program = first_example(&outside.join(name))?;
        write_program(&outside.join("user"), &format!("{name} = \"*\""), &program)?;
        cargo_in(&outside.join("user"), "run --quiet").run()?;
    }

    let from_git = tempfile::tempdir()?;
    let url = format!(
        "file:///{}",
        root().display().to_string().replace('\\', "/").trim_start_matches('/')
    );
    write_program(
        from_git.path(),
        &format!("tilewise-flash-core = {{ git = {url:?} }}"),
        &first_example(&outside.join("tilewise-flash-core"))?,
    )?;
    cargo_in(from_git.path(), "run --quiet").run()?;

    // The packaged lockfile names the registry's copies of our crates, which do not exist yet.
    fs::remove_file(outside.join("tilewise/Cargo.lock"))?;
    for (folder, source) in [
        (outside, ["--path", "tilewise"].as_slice()),
        (from_git.path(), &["--git", &url, "tilewise"]),
    ] {
        cargo_in(folder, "install --quiet --debug --root installed").args(source).run()?;
        command(folder.join("installed/bin/tilewise"))
            .args(["ipu", "--heads", "1", "--tokens", "32"])
            .run()?;
    }
    Ok(())
}

/// Unpacks a package into `outside/name`, and checks that it has its own README and licences.
fn unpack(name: &str, outside: &Path) -> Result<()> {
    let id = cargo("pkgid --package").arg(name).read()?;
    let version = id.trim().rsplit(['@', '#']).next().context("a package has a version")?;
    let folder = outside.join(name);
    fs::create_dir(&folder)?;
    let archive = target_dir().join(format!("package/{name}-{version}.crate"));
    command("tar")
        .args(["--strip-components=1", "-xmzf"])
        .arg(archive)
        .arg("-C")
        .arg(&folder)
        .run()?;
    for file in ["README.md", "LICENSE-MIT", "LICENSE-APACHE"] {
        ensure!(folder.join(file).exists(), "{name} is packaged without {file}");
    }
    Ok(())
}

/// The first example in a crate's README, as a program.
fn first_example(folder: &Path) -> Result<String> {
    let readme = fs::read_to_string(folder.join("README.md"))?;
    let lines: Vec<&str> = readme
        .lines()
        .skip_while(|line| *line != "```rust")
        .skip(1)
        .take_while(|line| *line != "```")
        .collect();
    ensure!(!lines.is_empty(), "{} has no example in its README", folder.display());
    let body: Vec<&str> = lines.into_iter().filter(|line| !line.starts_with("# ")).collect();
    Ok(format!(
        "fn main() -> Result<(), Box<dyn std::error::Error>> {{\n{}\nOk(())\n}}\n",
        body.join("\n")
    ))
}

fn write_program(folder: &Path, dependency: &str, main: &str) -> Result<()> {
    fs::create_dir_all(folder.join("src"))?;
    fs::write(
        folder.join("Cargo.toml"),
        format!(
            "[package]\nname = \"user\"\nedition = \"2024\"\n\n[dependencies]\n{dependency}\n\n[workspace]\n"
        ),
    )?;
    Ok(fs::write(folder.join("src/main.rs"), main)?)
}
