//! Pages that the caller owns, and their block table.

use std::ops::Range;

use tilewise_dtypes::internal::{cast, same_len, same_shape};
use tilewise_dtypes::{Result, ensure};
use tilewise_strided::Raw;

use crate::Heads;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Paged<'a> {
    /// Keys and values, as `[pages, page_tokens, kv_heads, dim]`.
    pub(crate) tensors: [Raw<'a>; 2],
    pub(crate) block_table: Raw<'a>,
    pub(crate) lens: &'a [usize],
}

/// One sequence's row of a block table.
#[derive(Clone, Copy)]
pub(crate) struct PageList<'a> {
    entries: &'a [i32],
    first: usize,
    stride: usize,
    pub(crate) page_tokens: usize,
}

impl PageList<'_> {
    /// One page that holds every key, as a plain tensor does.
    pub(crate) const WHOLE: Self =
        Self { entries: &[0], first: 0, stride: 0, page_tokens: usize::MAX };

    #[inline]
    pub(crate) fn entry(&self, index: usize) -> i32 {
        self.entries[self.first + index * self.stride]
    }
}

impl<'a> Paged<'a> {
    /// The KV heads and the head size of values, if the ranks are right.
    pub(crate) fn head_shape(&self) -> Result<[usize; 2]> {
        for (argument, tensor) in ["keys", "values"].iter().zip(&self.tensors) {
            let rank = tensor.shape().len();
            ensure!(rank == 4, Shape, "{argument} has {rank} axes, but pages have 4");
        }
        Ok([self.tensors[0].shape()[2], self.tensors[1].shape()[3]])
    }

    pub(crate) fn check_shapes(&self, heads: Heads, sequences: usize) -> Result<()> {
        self.head_shape()?;
        let [keys, values] = self.tensors.each_ref().map(Raw::shape);
        let [pages, page_tokens] = [keys[0], keys[1]];
        same_shape("keys", keys, &[pages, page_tokens, heads.kv, heads.dim])?;
        same_shape("values", values, &[pages, page_tokens, heads.kv, heads.value_dim])?;
        let entries = self.block_table.shape().last().copied().unwrap_or(0);
        same_shape("block_table", self.block_table.shape(), &[sequences, entries])?;
        same_len("lens", self.lens.len(), sequences)?;
        let capacity = entries.saturating_mul(page_tokens);
        for (index, &len) in self.lens.iter().enumerate() {
            ensure!(
                len <= capacity,
                Shape,
                "lens[{index}] is {len}, but {entries} pages of {page_tokens} tokens hold {capacity}"
            );
        }
        Ok(())
    }

    /// Checks a sequence's first `keys`, and the pages that hold those that are `seen`.
    pub(crate) fn check_sequence(
        &self,
        index: usize,
        keys: usize,
        seen: &Range<usize>,
    ) -> Result<()> {
        let len = self.lens[index];
        ensure!(keys <= len, Shape, "segment {index} has {keys} keys, but lens[{index}] is {len}");
        if seen.is_empty() {
            return Ok(());
        }
        let list = self.list(index);
        let pages = self.tensors[0].shape()[0];
        for entry in seen.start / list.page_tokens..seen.end.div_ceil(list.page_tokens) {
            let page = list.entry(entry);
            ensure!(
                usize::try_from(page).is_ok_and(|page| page < pages),
                Index,
                "block_table[{index}, {entry}] is {page}, but there are {pages} pages"
            );
        }
        Ok(())
    }

    pub(crate) fn list(&self, sequence: usize) -> PageList<'a> {
        let strides = self.block_table.layout.strides();
        PageList {
            entries: cast(self.block_table.bytes),
            // A table with no entries may have any strides.
            first: sequence.wrapping_mul(strides[0]),
            stride: strides[1],
            page_tokens: self.tensors[0].shape()[1],
        }
    }
}
