//! A model's files, held open.

use std::collections::HashMap;
use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use tilewise_dtypes::internal::error;
use tilewise_dtypes::{ErrorKind, Result};

use crate::context::{from_io, within};
use crate::{Header, Tensor, TensorInfo, Value, first_shard};

/// A GGUF model, in one file or in shards. The files stay open, so replacing them cannot mix two models.
#[derive(Debug)]
pub struct Gguf {
    /// The first shard comes first in both.
    headers: Vec<Header>,
    files: Vec<(PathBuf, File)>,
    /// For each tensor, its shard and its place among that shard's tensors.
    places: HashMap<String, (usize, usize)>,
}

impl Gguf {
    /// Reads the headers. Any shard stands for all of them.
    ///
    /// # Errors
    ///
    /// If a file cannot be read or is damaged, or the shards do not make up one whole model.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_path(path.as_ref())
    }

    fn open_path(path: &Path) -> Result<Self> {
        let mut files = Vec::new();
        let mut open = |path: PathBuf| {
            let (header, file) =
                within(format_args!("cannot read {}", path.display()), read_header(&path))?;
            files.push((path, file));
            Result::<_>::Ok(header)
        };
        let name = path.file_name().and_then(|name| name.to_str()).map(first_shard);
        let first = open(name.as_ref().map_or(path.into(), |name| path.with_file_name(name)))?;
        let mut headers = first
            .read_later_shards(&name.unwrap_or_default(), |name| open(path.with_file_name(name)))?;
        headers.insert(0, first);
        let mut places = HashMap::new();
        for (shard, header) in headers.iter().enumerate() {
            let tensors = header.tensors().iter().enumerate();
            places
                .extend(tensors.map(|(index, tensor)| (tensor.name().to_owned(), (shard, index))));
        }
        Ok(Self { headers, files, places })
    }

    /// The value of a metadata key.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.headers[0].get(key)
    }

    /// Every key and its value, in the order of the keys.
    pub fn metadata(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.headers[0].metadata()
    }

    /// The tensors of all the shards.
    pub fn tensors(&self) -> impl Iterator<Item = &TensorInfo> {
        self.headers.iter().flat_map(Header::tensors)
    }

    /// The tensor of this name, if there is one.
    pub fn tensor(&self, name: &str) -> Option<&TensorInfo> {
        self.places.get(name).map(|&(shard, index)| &self.headers[shard].tensors()[index])
    }

    /// Reads a tensor's bytes into memory.
    ///
    /// # Errors
    ///
    /// If there is no such tensor, its type is not implemented, reading fails, or memory runs out.
    pub fn read(&mut self, name: &str) -> Result<Tensor> {
        let Some(&(shard, index)) = self.places.get(name) else {
            let path = self.files[0].0.display();
            return Err(error(ErrorKind::Index, format_args!("{path} has no tensor {name}")));
        };
        let (path, file) = &mut self.files[shard];
        let tensor = self.headers[shard].tensors()[index].read(file);
        within(format_args!("cannot read {name} from {}", path.display()), tensor)
    }
}

fn read_header(path: &Path) -> Result<(Header, File)> {
    let file = File::open(path).map_err(from_io)?;
    let size = file.metadata().map_err(from_io)?.len();
    Ok((Header::read(BufReader::with_capacity(1 << 16, &file), size)?, file))
}
