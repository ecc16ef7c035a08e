//! Reading safetensors one tensor at a time, so that a model is never in memory twice.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use tilewise_primitives::{bf16, convert, f16};

use super::{ModelFiles, refuse_lfs_pointer};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// Elements in the type that they were stored in.
pub(crate) enum Tensor {
    F32(Vec<f32>),
    F16(Vec<f16>),
    Bf16(Vec<bf16>),
}

/// Evaluates `body` with `values` bound to a tensor's elements.
macro_rules! with_values {
    ($tensor:expr, |$values:ident| $body:expr) => {
        match $tensor {
            $crate::files::Tensor::F32($values) => $body,
            $crate::files::Tensor::F16($values) => $body,
            $crate::files::Tensor::Bf16($values) => $body,
        }
    };
}
pub(crate) use with_values;

impl Tensor {
    pub(crate) fn to_f32(&self) -> Result<Vec<f32>> {
        with_values!(self, |values| {
            let mut wide = vec![0.0; values.len()];
            convert(values, &mut wide)?;
            Ok(wide)
        })
    }

    /// The elements of both, in their common type or else in `f32`.
    pub(crate) fn join(self, other: Self) -> Result<Self> {
        Ok(match (self, other) {
            (Self::F16(first), Self::F16(second)) => Self::F16([first, second].concat()),
            (Self::Bf16(first), Self::Bf16(second)) => Self::Bf16([first, second].concat()),
            (first, second) => Self::F32([first.to_f32()?, second.to_f32()?].concat()),
        })
    }
}

struct Entry {
    path: PathBuf,
    data_start: u64,
    info: TensorInfo,
}

pub(crate) struct Weights {
    entries: HashMap<String, Entry>,
}

impl Weights {
    pub(crate) fn open(files: &ModelFiles) -> Result<Self> {
        let single = match files.local(SINGLE) {
            None if files.local(INDEX).is_none() => files.find(SINGLE)?,
            local => local,
        };
        let mut weights = Self { entries: HashMap::new() };
        if let Some(path) = single {
            return weights.add_file(&path).map(|()| weights);
        }
        let index = files
            .optional_config(INDEX)?
            .with_context(|| format!("{} has neither {SINGLE} nor {INDEX}", files.name))?;
        let shards: BTreeSet<String> =
            index.require::<BTreeMap<String, String>>("weight_map")?.into_values().collect();
        for shard in shards {
            ensure!(
                Path::new(&shard).file_name().is_some_and(|name| *name == *shard),
                "{INDEX} names {shard}, which is not a plain file name"
            );
            weights.add_file(&files.require(&shard)?)?;
        }
        Ok(weights)
    }

    fn add_file(&mut self, path: &Path) -> Result<()> {
        let name = path.display();
        let mut file = File::open(path).with_context(|| format!("cannot open {name}"))?;
        let size = file.metadata()?.len();
        let mut start = Vec::new();
        file.by_ref()
            .take(32)
            .read_to_end(&mut start)
            .with_context(|| format!("cannot read {name}"))?;
        refuse_lfs_pointer(path, &start)?;
        let data_start =
            start.first_chunk().map_or(u64::MAX, |&len| u64::from_le_bytes(len).saturating_add(8));
        ensure!(
            data_start <= size,
            "{name} is truncated or is not safetensors: its {size} bytes do not hold its header"
        );

        let mut header = Vec::new();
        file.seek(SeekFrom::Start(8))?;
        file.take(data_start - 8).read_to_end(&mut header)?;
        let metadata: Metadata = serde_json::from_slice(&header)
            .with_context(|| format!("{name} has a damaged header"))?;
        let needed = data_start.saturating_add(metadata.data_len() as u64);
        ensure!(
            needed <= size,
            "{name} is truncated: it has {size} bytes, but its header describes {needed}"
        );
        for (tensor, info) in metadata.tensors() {
            self.entries
                .insert(tensor, Entry { path: path.to_owned(), data_start, info: info.clone() });
        }
        Ok(())
    }

    pub(crate) fn contains(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    pub(crate) fn read(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let Entry { path, data_start, info } =
            self.entries.get(name).with_context(|| format!("the weights have no tensor {name}"))?;
        ensure!(
            info.shape == shape,
            "tensor {name} has shape {:?}, but config.json implies {shape:?}",
            info.shape
        );
        let mut file =
            File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        file.seek(SeekFrom::Start(data_start + info.data_offsets.0 as u64))?;
        let count = shape.iter().product();
        let tensor = match info.dtype {
            Dtype::F32 => read_values(file, count, f32::from_le_bytes).map(Tensor::F32),
            Dtype::F16 => read_values(file, count, f16::from_le_bytes).map(Tensor::F16),
            Dtype::BF16 => read_values(file, count, bf16::from_le_bytes).map(Tensor::Bf16),
            other => bail!(
                "tensor {name} holds {other}, which is not implemented (only F32, F16 and BF16 are)"
            ),
        };
        tensor.with_context(|| format!("cannot read tensor {name} from {}", path.display()))
    }

    pub(crate) fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        self.read(name, &[len])?.to_f32()
    }
}

fn read_values<T, const SIZE: usize>(
    mut file: File,
    count: usize,
    decode: impl Fn([u8; SIZE]) -> T,
) -> Result<Vec<T>> {
    const PIECE: usize = 1 << 15;
    let mut values = Vec::new();
    let mut piece = vec![[0; SIZE]; PIECE.min(count)];
    values.try_reserve_exact(count)?;
    while values.len() < count {
        let piece = &mut piece[..PIECE.min(count - values.len())];
        file.read_exact(piece.as_flattened_mut())?;
        values.extend(piece.iter().map(|&bytes| decode(bytes)));
    }
    Ok(values)
}
