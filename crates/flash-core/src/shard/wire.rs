//! A shard's state as bytes.
//!
//! ```text
//! the maker, as padded text; 8 words: the rank, 4 extents, the first key, the keys, the subtrees
//! 6 words: the hashes of the call's arguments
//! for each subtree: a word for its key block, and its floats
//! a word: the XXH64 of all the above
//! ```
//!
//! Words are `u64`. They and the floats have the machine's byte order.

use std::io::Write;

use tilewise_dtypes::internal::{error, reserve};
use tilewise_dtypes::{Error, ErrorKind, Result, ensure, simd_tier};
use tilewise_simd::Cpu;
use tilewise_strided::xxh64;
use tilewise_tile::Activations;

use super::subtree::{ResultShape, Subtree};
use super::terms::Terms;
use super::{ShardState, shard_keys, steps_of};

const MAKER_BYTES: usize = 64;
const HEADER_WORDS: usize = 8;
const WORD: usize = size_of::<u64>();
const ROTATED: &str = ", int4";

/// Names all that decides a state's bits, apart from its arguments.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Maker([u8; MAKER_BYTES]);

impl Maker {
    pub(super) fn current(activations: Activations, is_rotated: bool) -> Self {
        let rounding = match (activations, Cpu::current().bf16) {
            (Activations::F32, _) => "",
            (_, Some(_)) => ", bf16 products",
            (_, None) => ", bf16 operands",
        };
        let basis = if is_rotated { ROTATED } else { "" };
        let version = env!("CARGO_PKG_VERSION");
        let mut text = [b' '; MAKER_BYTES];
        write!(&mut text[..], "tilewise {version} on {}{rounding}{basis}", simd_tier())
            .expect("the longest name fits");
        Self(text)
    }

    pub(super) fn is_rotated(&self) -> bool {
        self.name().ends_with(ROTATED)
    }

    pub(super) fn check_same(&self, later: &Self) -> Result<()> {
        ensure!(
            self == later,
            Parameter,
            "the later state is from {:?}, but this one is from {:?}",
            later.name(),
            self.name()
        );
        Ok(())
    }

    fn name(&self) -> &str {
        str::from_utf8(&self.0).unwrap_or("an unknown source").trim_end()
    }
}

impl ShardState {
    /// The state as bytes, to send to another process with the same release and the same
    /// [tier](crate::simd_tier). They end with a checksum, but are not for storing.
    ///
    /// # Errors
    ///
    /// If memory runs out.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let shape = self.rows.value_shape();
        let mut header = [0; HEADER_WORDS];
        header[0] = shape.len();
        header[1..][..shape.len()].copy_from_slice(shape);
        header[5..].copy_from_slice(&[self.keys.start, self.keys.len(), self.subtrees.len()]);

        let mut bytes = Vec::new();
        let body = self.subtrees.len() * (WORD + self.rows.state_bytes());
        reserve(&mut bytes, MAKER_BYTES + HEADER_WORDS * WORD + size_of::<Terms>() + body + WORD)?;
        bytes.extend(self.maker.0);
        bytes.extend(header.iter().flat_map(|&word| (word as u64).to_ne_bytes()));
        bytes.extend(self.terms.0.iter().flat_map(|word| word.to_ne_bytes()));
        for subtree in &self.subtrees {
            bytes.extend((subtree.key_block as u64).to_ne_bytes());
            bytes.extend_from_slice(subtree.state.as_slice());
        }
        bytes.extend(xxh64(&bytes, 0).to_ne_bytes());
        Ok(bytes)
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    ///
    /// # Errors
    ///
    /// If the bytes are cut short or damaged, or are from another release or tier.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let (checked, checksum) = bytes.split_last_chunk().ok_or_else(malformed)?;
        let (maker, bytes) = checked.split_first_chunk().ok_or_else(malformed)?;
        let maker = Maker(*maker);
        let is_rounded = maker.name().contains("bf16");
        let activations = if is_rounded { Activations::BothBf16 } else { Activations::F32 };
        let ours = Maker::current(activations, maker.is_rotated());
        ensure!(
            maker == ours,
            Format,
            "the state is from {:?}, but this is {:?}",
            maker.name(),
            ours.name()
        );
        if xxh64(checked, 0).to_ne_bytes() != *checksum {
            return Err(malformed());
        }
        let (header, bytes) = words::<HEADER_WORDS>(bytes)?;
        let (terms, body) = words(bytes)?;
        let [rank @ (3 | 4), ref shape @ .., first_key, len, count] = header.map(size) else {
            return Err(malformed());
        };
        let rows =
            ResultShape::new(&shape[..rank - 1], shape[rank - 1]).map_err(|_| malformed())?;
        let keys = shard_keys(first_key, len).map_err(|_| malformed())?;
        let subtree_bytes = rows.state_bytes().saturating_add(WORD);
        if count > 2 * usize::BITS as usize
            || count.checked_mul(subtree_bytes) != Some(body.len())
            || (maker.is_rotated() && rows.value_dim() > tilewise_tile::nibbles::MAX_DIM)
        {
            return Err(malformed());
        }

        let mut subtrees = Vec::new();
        reserve(&mut subtrees, count)?;
        let mut later_steps = steps_of(&keys);
        for bytes in body.chunks_exact(subtree_bytes) {
            let ([key_block], state) = words(bytes)?;
            let key_block = size(key_block);
            if !later_steps.contains(&key_block) {
                return Err(malformed());
            }
            later_steps.start = key_block + 1;
            let mut subtree = Subtree::new(key_block, &rows)?;
            subtree.state.as_mut_slice().copy_from_slice(state);
            subtrees.push(subtree);
        }
        Ok(Self { maker, terms: Terms(terms), rows, keys, subtrees })
    }
}

/// The first words of `bytes`, and the rest.
fn words<const COUNT: usize>(bytes: &[u8]) -> Result<([u64; COUNT], &[u8])> {
    let (words, rest) = bytes.split_at_checked(COUNT * WORD).ok_or_else(malformed)?;
    Ok((std::array::from_fn(|index| u64::from_ne_bytes(words.as_chunks().0[index])), rest))
}

fn size(word: u64) -> usize {
    word.try_into().unwrap_or(usize::MAX)
}

fn malformed() -> Error {
    error(ErrorKind::Format, format_args!("a shard's state is cut short or damaged"))
}
