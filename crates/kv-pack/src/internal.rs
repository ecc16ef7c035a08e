//! How `tilewise-flash-core` reads the cache. **Internal**: it changes in any release.

use std::ops::Range;

use tilewise_dtypes::Result;
use tilewise_dtypes::internal::{Format, bytes_mut};
use tilewise_strided::MatRef;
use tilewise_tile::{COLUMN_GROUP, nibbles};

use crate::layers::LayerSlot;
use crate::page::{KeyBasis, PageLayout};
pub use crate::page::{KvKind, PAGE_TOKENS};
use crate::table::Table;
use crate::{KvCache, SequenceId};

/// One layer of one sequence.
#[derive(Clone, Debug)]
pub struct Pages<'a> {
    cache: &'a KvCache,
    table: &'a Table,
    layout: &'a PageLayout,
    slot: LayerSlot,
    basis: KeyBasis,
    /// The positions that the layer holds.
    pub kept: Range<usize>,
}

impl<'a> Pages<'a> {
    /// Checks the handle and the layer.
    pub fn new(cache: &'a KvCache, sequence: SequenceId, layer: usize) -> Result<Self> {
        let sequence = cache.sequences.get(sequence)?;
        let slot = cache.layers.slot(layer)?;
        let table = &sequence.tables[slot.table];
        let layout = cache.layers.layout(slot);
        Ok(Self { cache, table, layout, slot, basis: sequence.basis, kept: sequence.kept(slot) })
    }

    /// One head of one page.
    #[inline(always)]
    pub fn record(&self, head: usize, page: usize) -> Record<'a> {
        let (layout, pool) = (self.layout, &self.cache.pool);
        Record { layout, bytes: &pool.bytes(self.table.page(page))[layout.record(self.slot, head)] }
    }

    /// A number for a page, which is the same in every sequence that shares it.
    #[inline]
    pub fn id(&self, page: usize) -> usize {
        self.cache.pool.bytes(self.table.page(page)).as_ptr().addr()
    }

    /// The elements of an int8 key that are stored rotated, panel by panel. The same elements of a
    /// query must be rotated too.
    #[inline]
    pub fn rotated_key_elements(&self) -> Range<usize> {
        self.layout.rotated_elements(KvKind::Keys, self.basis)
    }

    /// The element type of [`Record::elements`], if a tile can read those bytes in place.
    #[inline]
    pub fn in_place_format(&self) -> Option<Format> {
        self.layout.in_place_format()
    }

    /// The `f32` elements that [`rearranged`](Self::rearranged) needs, in any storage.
    pub fn scratch_to_rearrange(head_dim: usize, value_dim: usize) -> usize {
        let token = head_dim + value_dim.next_multiple_of(COLUMN_GROUP) + 2;
        (PAGE_TOKENS * token) + token.next_multiple_of(COLUMN_GROUP)
    }

    /// A copy of a record in which token `i` is the sequence's token at `positions[i]`.
    pub fn rearranged(
        &self,
        [head, page]: [usize; 2],
        positions: &[usize; PAGE_TOKENS],
        scratch: &'a mut [f32],
    ) -> Record<'a> {
        let Record { layout, bytes } = self.record(head, page);
        let (copy, packed) = bytes_mut(scratch).split_at_mut(bytes.len());
        copy.copy_from_slice(bytes);
        for (token, &position) in positions.iter().enumerate() {
            if position != page * PAGE_TOKENS + token {
                let source = self.record(head, position / PAGE_TOKENS).bytes;
                layout.pack(source, position % PAGE_TOKENS..position % PAGE_TOKENS + 1, packed);
                layout.unpack(copy, token..token + 1, packed);
            }
        }
        Record { layout, bytes: copy }
    }
}

/// The keys and values of one head in one page, with its unused tokens.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    layout: &'a PageLayout,
    bytes: &'a [u8],
}

impl<'a> Record<'a> {
    /// One panel as `[tokens, dims]`, with any padding. The storage is not 4-bit.
    #[inline(always)]
    pub fn panel(&self, kind: KvKind, panel: usize) -> MatRef<'a> {
        self.layout.panel(self.bytes, kind, panel)
    }

    /// The bytes of all the keys, or of all the values, panel after panel.
    #[inline(always)]
    pub fn elements(&self, kind: KvKind) -> &'a [u8] {
        self.layout.elements(self.bytes, kind)
    }

    /// One panel of 4-bit storage, as the right operand of its product.
    #[inline(always)]
    pub fn nibbles(&self, kind: KvKind, panel: usize) -> nibbles::NibbleBlock<'a> {
        self.layout.nibbles(self.bytes, kind, panel)
    }

    /// A factor for each token, if the products need one.
    #[inline]
    pub fn scales(&self, kind: KvKind) -> Option<&'a [f32]> {
        self.layout.scales(self.bytes, kind)
    }
}
