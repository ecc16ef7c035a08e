//! Reading objdump's output.

use std::path::Path;

use anyhow::{Context, Result};

use crate::shell::{Run, command};

pub(super) fn disassemble(objdump: &str, file: &Path) -> Result<String> {
    let mut objdump = command(objdump);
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
    /// The body of each loop whose jumps, but for the last, all leave it.
    pub(super) fn inner_loops(&self) -> Vec<Vec<&'a str>> {
        let ending_at = |last: usize| {
            let (end, jump) = self.instructions[last];
            let start = target(jump).filter(|&start| start <= end)?;
            let first = self.instructions.partition_point(|&(address, _)| address < start);
            let body = Vec::from_iter(self.instructions[first..last].iter().map(|&(_, text)| text));
            let stays = |text: &&str| target(text).is_some_and(|to| (start..=end).contains(&to));
            let ends = |text: &&str| ["jmp", "b\t", "ret"].iter().any(|end| text.starts_with(end));
            (!body.iter().any(|text| stays(text) || ends(text))).then_some(body)
        };
        (0..self.instructions.len()).filter_map(ending_at).collect()
    }
}

fn target(instruction: &str) -> Option<u64> {
    let jumps = ["j", "b\t", "b.", "cbz", "cbnz", "tbz", "tbnz"];
    jumps.iter().find(|jump| instruction.starts_with(**jump))?;
    // The address comes last, before its name in angle brackets.
    let address = instruction.split(" <").next()?.split_whitespace().next_back()?;
    u64::from_str_radix(address, 16).ok()
}
