//! Reading objdump's output.

use std::path::Path;

use anyhow::{Context, Result};

use crate::shell::{Run, command};

pub(super) fn disassemble(file: &Path) -> Result<String> {
    let mut objdump = command("objdump");
    objdump.args(["--disassemble", "--demangle", "--no-show-raw-insn"]).arg(file);
    objdump.read().context("the disassembly check needs objdump, from binutils")
}

pub(super) struct Function<'a> {
    pub(super) name: &'a str,
    instructions: Vec<(u64, &'a str)>,
}

pub(super) fn functions(listing: &str) -> Vec<Function<'_>> {
    let mut functions = Vec::new();
    for line in listing.lines() {
        if let Some((_, name)) = line.strip_suffix(">:").and_then(|line| line.split_once(" <")) {
            functions.push(Function { name, instructions: Vec::new() });
        } else if let Some((address, text)) = line.split_once(":\t")
            && let Ok(address) = u64::from_str_radix(address.trim(), 16)
            && let Some(function) = functions.last_mut()
        {
            function.instructions.push((address, text));
        }
    }
    functions
}

impl<'a> Function<'a> {
    /// The body of each loop that has no jump but its last.
    pub(super) fn inner_loops(&self) -> Vec<Vec<&'a str>> {
        let straight = self.instructions.split_inclusive(|(_, text)| text.starts_with('j'));
        straight
            .filter_map(|block| {
                let target = block.last()?.1.split_whitespace().nth(1)?;
                let target = u64::from_str_radix(target, 16).ok()?;
                let start = block.iter().position(|&(address, _)| address == target)?;
                Some(block[start..].iter().map(|&(_, text)| text).collect())
            })
            .collect()
    }
}
