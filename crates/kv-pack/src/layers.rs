//! Which layers share a page.
//!
//! Layers with different windows drop their pages at different times, and layers of different shapes
//! have different layouts. So each kind of layer has tables of its own. All pages have one size, so
//! that any free page serves any table:
//!
//! ```text
//! layer   0  1  2  3  4  5      Four local layers and two global ones make three tables of two.
//! window  L  L  G  L  L  G
//! table   1  1  0  2  2  0
//! ```

use tilewise_dtypes::internal::{element_count, reserve, same_len};
use tilewise_dtypes::{Result, ensure};

use crate::page::PageLayout;
use crate::{CacheConfig, LayerConfig, Window};

#[derive(Debug)]
pub(crate) struct Layers {
    pub(crate) config: CacheConfig,
    /// How many of the layers hold keys.
    pub(crate) held: usize,
    pub(crate) page_bytes: usize,
    /// Empty if every layer is as `config` says.
    slots: Vec<Option<LayerSlot>>,
    pub(crate) tables: Vec<TableKind>,
}

/// What the layers of one table have in common.
#[derive(Debug)]
pub(crate) struct TableKind {
    pub(crate) window: Option<Window>,
    pub(crate) layout: PageLayout,
}

/// Where a layer's keys and values are.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LayerSlot {
    /// Its place among the layers that hold keys.
    pub(crate) index: usize,
    pub(crate) table: usize,
    /// Its place among the layers of a page.
    pub(crate) within: usize,
}

/// A layer that holds keys.
struct Held {
    layer: usize,
    index: usize,
    window: Option<Window>,
    config: CacheConfig,
    bytes: usize,
}

impl Held {
    fn kind(&self) -> (Option<[usize; 2]>, [usize; 3]) {
        (self.window.map(|window| [window.left, window.margin]), self.config.head_shape())
    }
}

impl Layers {
    pub(crate) fn alike(config: CacheConfig) -> Result<Self> {
        ensure!(config.layers > 0, Parameter, "layers is 0, but a cache needs at least 1");
        let layout = PageLayout::new(config, config.layers)?;
        let tables = try_collect([TableKind { window: None, layout }])?;
        Ok(Self {
            config,
            held: config.layers,
            page_bytes: layout.page_bytes,
            slots: Vec::new(),
            tables,
        })
    }

    /// `argument` is the caller's name for `each`.
    pub(crate) fn new(
        config: CacheConfig,
        argument: &str,
        each: impl ExactSizeIterator<Item = LayerConfig>,
    ) -> Result<Self> {
        ensure!(config.layers > 0, Parameter, "layers is 0, but a cache needs at least 1");
        same_len(argument, each.len(), config.layers)?;
        let mut held = Vec::new();
        reserve(&mut held, each.len())?;
        for (layer, own) in each.enumerate().filter(|(_, own)| !own.is_empty) {
            let config = own.applied_to(config);
            let bytes = PageLayout::new(config, 1)?.page_bytes;
            held.push(Held { layer, index: held.len(), window: own.window, config, bytes });
        }
        ensure!(
            !held.is_empty(),
            Parameter,
            "every layer is empty, but a cache needs at least 1 with keys"
        );
        held.sort_unstable_by_key(|layer| (layer.kind(), layer.layer));
        let mut kinds = Vec::new();
        reserve(&mut kinds, held.len())?;
        kinds.extend(held.chunk_by(|a, b| a.kind() == b.kind()));

        let page_bytes = best_page_bytes(&kinds)?;
        let (mut slots, mut tables) = (try_collect((0..config.layers).map(|_| None))?, Vec::new());
        for sharing in kinds.iter().flat_map(|kind| kind.chunks(per_page(kind, page_bytes))) {
            let table = tables.len();
            for (within, &Held { layer, index, .. }) in sharing.iter().enumerate() {
                slots[layer] = Some(LayerSlot { index, table, within });
            }
            reserve(&mut tables, table + 1)?;
            tables.push(TableKind {
                window: sharing[0].window,
                layout: PageLayout::new(sharing[0].config, sharing.len())?,
            });
        }
        Ok(Self { config, held: held.len(), page_bytes, slots, tables })
    }

    /// `None` for a layer that holds nothing, or that the cache does not have.
    #[inline]
    pub(crate) fn find(&self, layer: usize) -> Option<LayerSlot> {
        let alike = (layer < self.config.layers).then_some(LayerSlot {
            index: layer,
            table: 0,
            within: layer,
        });
        self.slots.get(layer).copied().unwrap_or(alike)
    }

    #[inline]
    pub(crate) fn slot(&self, layer: usize) -> Result<LayerSlot> {
        let count = self.config.layers;
        ensure!(layer < count, Index, "layer is {layer}, but the cache has {count} layers");
        let slot = self.find(layer);
        ensure!(slot.is_some(), Index, "layer is {layer}, which holds no keys in this cache");
        Ok(slot.expect("it was just checked"))
    }

    /// The layers that hold keys, in order.
    pub(crate) fn all_slots(&self) -> impl Iterator<Item = LayerSlot> {
        (0..self.config.layers).filter_map(|layer| self.find(layer))
    }

    #[inline]
    pub(crate) fn layout(&self, slot: LayerSlot) -> &PageLayout {
        &self.tables[slot.table].layout
    }

    /// Whether every layer holds keys of the config's shape.
    pub(crate) fn have_one_shape(&self) -> bool {
        self.held == self.config.layers
            && self.tables.iter().all(|table| table.layout.config == self.config)
    }
}

/// How many layers of a kind share a page.
fn per_page(kind: &[Held], page_bytes: usize) -> usize {
    page_bytes.checked_div(kind[0].bytes).unwrap_or(usize::MAX)
}

/// The largest page with which all tables together take the least memory. If the kinds have one
/// shape, it holds the greatest common divisor of their numbers of layers, and wastes nothing.
fn best_page_bytes(kinds: &[&[Held]]) -> Result<usize> {
    let least = kinds.iter().map(|kind| kind[0].bytes).fold(0, usize::max);
    let candidates = kinds
        .iter()
        .flat_map(|kind| (1..=kind.len()).map(|layers| layers.saturating_mul(kind[0].bytes)));
    let total = |page_bytes: usize| {
        let tables = kinds.iter().map(|kind| kind.len().div_ceil(per_page(kind, page_bytes)));
        page_bytes.saturating_mul(tables.sum())
    };
    let best =
        candidates.filter(|&bytes| bytes >= least).min_by_key(|&bytes| (total(bytes), !bytes));
    element_count("a page", &[best.unwrap_or(least)])
}

/// Like `collect`, but running out of memory is an error.
pub(crate) fn try_collect<T>(
    items: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator>,
) -> Result<Vec<T>> {
    let items = items.into_iter();
    let mut list = Vec::new();
    reserve(&mut list, items.len())?;
    list.extend(items);
    Ok(list)
}
