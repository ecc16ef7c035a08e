//! Which layers share a page.
//!
//! Layers with different windows drop their pages at different times, so they need tables of their
//! own. Every table gets the same number of layers, so that any free page serves any of them:
//!
//! ```text
//! layer   0  1  2  3  4  5      Four local layers and two global ones make three tables of two.
//! window  L  L  G  L  L  G
//! table   1  1  0  2  2  0
//! ```

use tilewise_dtypes::internal::{reserve, same_len};
use tilewise_dtypes::{Result, ensure};

use crate::Window;

#[derive(Debug)]
pub(crate) struct Layers {
    pub(crate) count: usize,
    pub(crate) per_page: usize,
    /// Each layer's place when they are sorted by window. Empty if there are no windows.
    places: Vec<usize>,
    /// The window of each table.
    pub(crate) windows: Vec<Option<Window>>,
}

/// Where a layer's keys and values are.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LayerSlot {
    pub(crate) table: usize,
    /// Its place among the layers of a page.
    pub(crate) within: usize,
}

impl Layers {
    pub(crate) fn new(count: usize, windows: Option<&[Option<Window>]>) -> Result<Self> {
        ensure!(count > 0, Parameter, "layers is 0, but a cache needs at least 1");
        let Some(windows) = windows else {
            let windows = try_collect([None])?;
            return Ok(Self { count, per_page: count, places: Vec::new(), windows });
        };
        same_len("windows", windows.len(), count)?;
        let mut sorted = try_collect(0..count)?;
        sorted.sort_unstable_by_key(|&layer| (windows[layer].map(|w| (w.left, w.margin)), layer));
        let kinds = sorted.chunk_by(|&a, &b| windows[a] == windows[b]);
        let per_page = kinds.map(<[usize]>::len).fold(0, greatest_common_divisor);
        let mut places = try_collect(0..count)?;
        sorted.iter().enumerate().for_each(|(place, &layer)| places[layer] = place);
        let windows = try_collect(sorted.iter().step_by(per_page).map(|&layer| windows[layer]))?;
        Ok(Self { count, per_page, places, windows })
    }

    #[inline]
    pub(crate) fn slot(&self, layer: usize) -> Result<LayerSlot> {
        let count = self.count;
        ensure!(layer < count, Index, "layer is {layer}, but the cache has {count} layers");
        Ok(self.places.get(layer).map_or(LayerSlot { table: 0, within: layer }, |place| {
            LayerSlot { table: place / self.per_page, within: place % self.per_page }
        }))
    }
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

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
