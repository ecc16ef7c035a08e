//! Reading a model one tensor at a time, so that it is never in memory twice.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rayon::prelude::*;
use ring::digest::{self, SHA256};
use tilewise_primitives::WeightType;

use super::entry::Entry;
use super::tensor::{Tensor, zeroed};
use super::{ModelFiles, hex, safetensors};

#[derive(Clone)]
pub(crate) struct Tensors {
    entries: HashMap<String, Entry>,
    /// What the shapes are expected from.
    settings: &'static str,
    /// Tensors that would change the result if they were left out, until they are read.
    unread: RefCell<BTreeSet<String>>,
}

impl Tensors {
    pub(super) fn open(files: &ModelFiles) -> Result<Self> {
        let Some(gguf) = &files.gguf else {
            let entries = safetensors::entries(files)?;
            return Ok(Self { entries, settings: "config.json", unread: RefCell::default() });
        };
        let entries = HashMap::from_iter(gguf.entries(|shard| files.require(shard))?);
        let unread = RefCell::new(entries.keys().cloned().collect());
        Ok(Self { entries, settings: "the metadata", unread })
    }

    pub(crate) fn contains(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    /// Gives each tensor the name that `renamed` has for it, if it has one.
    pub(crate) fn rename(&mut self, renamed: impl Fn(&str) -> Option<String>) {
        let entries = self.entries.drain();
        self.entries =
            entries.map(|(name, entry)| (renamed(&name).unwrap_or(name), entry)).collect();
    }

    /// If there is a tensor of this name, replaces it by `parts` that lie end to end in it.
    pub(crate) fn split(
        &mut self,
        name: &str,
        shape: &[usize],
        parts: impl IntoIterator<Item = (String, Vec<usize>)>,
    ) -> Result<()> {
        if !self.contains(name) {
            return Ok(());
        }
        let mut rest = self.entry(name, shape)?.clone();
        for (part, shape) in parts {
            ensure!(!self.contains(&part), "there is a tensor {part}, and {name} holds it too");
            let entry = Entry { shape, ..rest.clone() };
            rest.start += entry.size_bytes()? as u64;
            self.entries.insert(part, entry);
        }
        Ok(())
    }

    /// Whether two tensors are stored alike, byte for byte.
    pub(crate) fn are_same(&self, names: [&str; 2]) -> Result<bool> {
        let [Some(first), Some(second)] = names.map(|name| self.entries.get(name)) else {
            return Ok(false);
        };
        first.is_same_as(second).with_context(|| cannot_read(names[0], first))
    }

    /// A hash of every tensor's name and bytes, however they are spread over files.
    pub(crate) fn digest(&self) -> Result<String> {
        let tensors = self.entries.par_iter().map(|(name, entry)| {
            Ok((name, entry.digests().with_context(|| cannot_read(name, entry))?))
        });
        let mut whole = digest::Context::new(&SHA256);
        for (name, pieces) in tensors.collect::<Result<BTreeMap<_, _>>>()? {
            whole.update(name.as_bytes());
            pieces.iter().for_each(|piece| whole.update(piece.as_ref()));
        }
        Ok(hex(whole.finish()))
    }

    pub(crate) fn weight_type(&self, name: &str) -> Option<WeightType> {
        self.entries.get(name)?.kind.clone().ok()
    }

    pub(crate) fn read(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        Ok(Tensor {
            shape: shape.into(),
            ..self.read_joined(&[(name.into(), shape.into())], Vec::new())?
        })
    }

    /// Reads tensors of one type and one row length as a single matrix, into `words` if that is enough.
    pub(crate) fn read_joined(
        &self,
        tensors: &[(String, Vec<usize>)],
        mut words: Vec<u32>,
    ) -> Result<Tensor> {
        let entries = tensors.iter().map(|(name, shape)| self.entry(name, shape));
        let entries = entries.collect::<Result<Vec<_>>>()?;
        let weight_type = entries[0].kind.clone().map_err(|other| {
            anyhow!(
                "tensor {} holds {other}, which is not implemented (only F32, F16 and BF16 are)",
                tensors[0].0
            )
        })?;
        let rows = entries.iter().map(|entry| entry.shape.iter().rev().skip(1).product::<usize>());
        let shape = vec![rows.sum(), entries[0].shape.last().copied().unwrap_or(1)];
        let size = weight_type.size_bytes(&shape)?;
        if size_of_val(&words[..]) < size {
            drop(words);
            // Unlike `resize`, this leaves the pages to be touched by all the threads that read.
            words = zeroed(size.div_ceil(4))?;
        }
        let mut rest = bytemuck::cast_slice_mut(&mut words);
        for ((name, _), entry) in tensors.iter().zip(entries) {
            let own;
            (own, rest) = rest.split_at_mut(entry.size_bytes()?);
            entry.read_bytes(own).with_context(|| cannot_read(name, entry))?;
        }
        Ok(Tensor { weight_type, shape, words })
    }

    pub(crate) fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        self.read(name, &[len])?.to_f32()
    }

    /// Lets the tensors whose names start so go unread.
    pub(crate) fn skip(&self, prefix: &str) {
        self.unread.borrow_mut().retain(|name| !name.starts_with(prefix));
    }

    /// Refuses a GGUF file that holds more than the model has read.
    pub(crate) fn check_all_read(&self) -> Result<()> {
        match self.unread.borrow().first() {
            Some(name) => bail!("the file has a tensor {name}, which is not implemented"),
            None => Ok(()),
        }
    }

    fn entry(&self, name: &str, shape: &[usize]) -> Result<&Entry> {
        let entry =
            self.entries.get(name).with_context(|| format!("the weights have no tensor {name}"))?;
        ensure!(
            entry.shape == shape,
            "tensor {name} has shape {:?}, but {} implies {shape:?}",
            entry.shape,
            self.settings
        );
        self.unread.borrow_mut().remove(name);
        Ok(entry)
    }
}

fn cannot_read(name: &str, entry: &Entry) -> String {
    format!("cannot read tensor {name} from {}", entry.source.path.display())
}
