//! Releases crates one at a time into a registry in a folder, and runs a program on each mixture.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::program::{cargo_in, first_example, write_program};
use crate::shell::{INTERNAL, LIBRARIES, Run, command};

/// An internal crate, and the one user that moves to its next major version.
const MOVES: [(&str, &str); INTERNAL.len()] =
    [("tile", "primitives"), ("simd", "reduce"), ("strided", "reduce")];

/// `unpacked` holds the packages, and a configuration that patches them in.
pub(super) fn run(unpacked: &Path) -> Result<()> {
    let public = LIBRARIES.iter().filter(|name| !INTERNAL.contains(name));
    let mut dependencies = String::new();
    let mut source = String::new();
    let mut calls = String::new();
    for name in public {
        let module = name.replace('-', "_");
        let example = first_example(&unpacked.join(format!("tilewise-{name}")))?;
        dependencies += &format!("tilewise-{name} = \"*\"\n");
        source += &format!("mod {module} {{\n{example}\npub fn run() {{ main().unwrap() }} }}\n");
        calls += &format!("{module}::run();\n");
    }
    // One crate's view goes to the others, which needs a single `dtypes`.
    source += &format!(
        "fn main() {{\n{calls}
        let view: tilewise_reduce::View<f32> = tilewise_flash_core::View::from(&[1.0][..]);
        tilewise_primitives::copy(view, (&mut [0.0][..]).into()).unwrap();\n}}\n"
    );

    let folder = tempfile::tempdir()?;
    let registry = Registry { unpacked, folder: folder.path().join("registry") };
    write_program(&unpacked.join("mixed"), &dependencies, &source)?;
    cargo_in(&unpacked.join("mixed"), "vendor --quiet --respect-source-config")
        .arg(&registry.folder)
        .read()?;
    for name in LIBRARIES {
        registry.release(name, &registry.version(name)?, None)?;
    }
    let user = &folder.path().join("user");
    write_program(user, &dependencies, &source)?;
    fs::create_dir(user.join(".cargo"))?;
    fs::write(
        user.join(".cargo/config.toml"),
        "source.crates-io.replace-with = \"local\"\nsource.local.directory = \"../registry\"\n",
    )?;

    // A patch of any crate replaces that crate alone.
    for name in LIBRARIES {
        let before = resolved(user)?;
        let patch = registry.version(name)?.patch(1);
        registry.release(name, &patch, None)?;
        cargo_in(user, "update --quiet").run()?;
        let added = Vec::from_iter(resolved(user)?.difference(&before).cloned());
        ensure!(added == [format!("tilewise-{name} v{patch}")], "{name}'s patch gave {added:?}");
        if name == "dtypes" {
            cargo_in(user, "run --quiet").run()?;
        }
    }

    for (count, (internal, moved)) in (2..).zip(MOVES) {
        let major = registry.version(internal)?.next_major();
        registry.release(internal, &major, None)?;
        let patch = registry.version(moved)?.patch(count);
        registry.release(moved, &patch, Some((internal, &major)))?;
        cargo_in(user, "update --quiet").run()?;
        let prefix = format!("tilewise-{internal} v");
        let versions = resolved(user)?.iter().filter(|id| id.starts_with(&prefix)).count();
        ensure!(versions == 2, "the program holds {versions} versions of {internal}, not 2");
        cargo_in(user, "run --quiet").run()?;
    }
    Ok(())
}

/// Each package in a program, as `name vVERSION`.
fn resolved(program: &Path) -> Result<BTreeSet<String>> {
    let tree = cargo_in(program, "tree --quiet --prefix none --no-dedupe").read()?;
    Ok(tree.lines().map(str::to_owned).collect())
}

struct Registry<'a> {
    unpacked: &'a Path,
    folder: PathBuf,
}

impl Registry<'_> {
    fn manifest(&self, name: &str) -> Result<String> {
        Ok(fs::read_to_string(self.unpacked.join(format!("tilewise-{name}/Cargo.toml")))?)
    }

    /// The version in the workspace.
    fn version(&self, name: &str) -> Result<Version> {
        let manifest = self.manifest(name)?;
        let text = manifest.lines().find_map(|line| line.strip_prefix("version = "));
        let parts = text.context("a package has a version")?.trim_matches('"').split('.');
        let parts: Vec<u32> = parts.map(str::parse).collect::<Result<_, _>>()?;
        Ok(Version(parts.try_into().ok().context("a version has three parts")?))
    }

    /// Adds a crate under `version`, with one requirement changed if it is `moved_to` another.
    fn release(
        &self,
        name: &str,
        version: &Version,
        moved_to: Option<(&str, &Version)>,
    ) -> Result<()> {
        let mut manifest = with_version(&self.manifest(name)?, "[package]", version)?;
        if let Some((internal, major)) = moved_to {
            let table = format!("[dependencies.tilewise-{internal}]");
            manifest = with_version(&manifest, &table, major)?;
        }
        let folder = self.folder.join(format!("tilewise-{name}-{version}"));
        let package = self.unpacked.join(format!("tilewise-{name}"));
        command("cp").arg("-r").arg(package).arg(&folder).read()?;
        fs::write(folder.join("Cargo.toml"), manifest)?;
        Ok(fs::write(folder.join(".cargo-checksum.json"), r#"{"files":{}}"#)?)
    }
}

/// Sets the `version` in one table of a manifest, as `cargo package` writes them.
fn with_version(manifest: &str, table: &str, version: &Version) -> Result<String> {
    let missing = || format!("{table} has no version");
    let (before, rest) = manifest.split_once(table).with_context(missing)?;
    let (between, rest) = rest.split_once("\nversion = ").with_context(missing)?;
    let (_, after) = rest.split_once('\n').with_context(missing)?;
    Ok(format!("{before}{table}{between}\nversion = \"{version}\"\n{after}"))
}

struct Version([u32; 3]);

impl Version {
    fn patch(&self, ahead: u32) -> Self {
        let [major, minor, patch] = self.0;
        Self([major, minor, patch + ahead])
    }

    /// The next version that a caret does not accept.
    fn next_major(&self) -> Self {
        match self.0 {
            [0, minor, _] => Self([0, minor + 1, 0]),
            [major, ..] => Self([major + 1, 0, 0]),
        }
    }
}

impl std::fmt::Display for Version {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [major, minor, patch] = self.0;
        write!(f, "{major}.{minor}.{patch}")
    }
}
