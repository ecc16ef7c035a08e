//! Models that are split into files named `STEM-00001-of-00003.gguf`.

use tilewise_dtypes::{Result, ensure};

use crate::Header;
use crate::context::malformed;
use crate::header::check_names;

/// The name of the file that has a model's metadata: its first shard if `file_name` is any shard,
/// and otherwise `file_name` itself.
pub fn first_shard(file_name: &str) -> String {
    shard_name(file_name, 0).unwrap_or_else(|| file_name.to_owned())
}

/// The name of one shard, from 0, if `file_name` is named like a shard.
fn shard_name(file_name: &str, index: u32) -> Option<String> {
    let (numbered, count) = file_name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, number) = numbered.rsplit_once('-')?;
    let is_number = |text: &str| text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit());
    (is_number(number) && is_number(count))
        .then(|| format!("{stem}-{:05}-of-{count}.gguf", index + 1))
}

impl Header {
    /// Given a model's first or only file, has `open` read the header of each later shard by its name.
    ///
    /// # Errors
    ///
    /// If `open` fails, or the shards do not make up one whole model.
    pub fn read_later_shards<E: From<crate::Error>>(
        &self,
        file_name: &str,
        mut open: impl FnMut(&str) -> Result<Header, E>,
    ) -> Result<Vec<Header>, E> {
        let (number, count) =
            (self.count("split.no")?.unwrap_or(0), self.count("split.count")?.unwrap_or(1));
        if number != 0 {
            return Err(malformed(format_args!(
                "split.no is {number}, so this is not a model's first shard"
            ))
            .into());
        }
        let mut later = Vec::new();
        for index in 1..count {
            let name = shard_name(file_name, index).ok_or_else(|| {
                let pattern = format_args!("STEM-00001-of-{count:05}.gguf");
                malformed(format_args!(
                    "{file_name} is one of {count} shards, but is not named like {pattern}"
                ))
            })?;
            let shard = open(&name)?;
            if [shard.count("split.no")?, shard.count("split.count")?] != [Some(index), Some(count)]
            {
                return Err(malformed(format_args!(
                    "{name} is not shard {} of {count}",
                    index + 1
                ))
                .into());
            }
            later.push(shard);
        }
        // Merging shards leaves a count of 0, and the keys otherwise as they were.
        if count > 0 {
            self.check_tensors_with(&later)?;
        }
        Ok(later)
    }

    fn check_tensors_with(&self, later: &[Self]) -> Result<()> {
        let all = self.tensors().iter().chain(later.iter().flat_map(Self::tensors));
        let found = all.clone().count();
        let claimed = self.count("split.tensors.count")?.map_or(found, |count| count as usize);
        ensure!(
            found == claimed,
            Format,
            "split.tensors.count is {claimed}, but the shards have {found} tensors"
        );
        check_names(all)
    }
}
