//! The numbers that describe a saved sequence and its layers.

use tilewise_dtypes::internal::error;
use tilewise_dtypes::{ErrorKind, Result, ensure};

use crate::layers::Layers;
use crate::{CacheConfig, Storage, Window};

/// A storage is saved as its place here, so new ones go last.
const STORAGES: [Storage; 5] =
    [Storage::F32, Storage::F16, Storage::Bf16, Storage::Int8, Storage::Int4];

/// What must agree between the cache that saves and the one that restores.
pub(super) fn shape_numbers(config: &CacheConfig) -> [usize; 6] {
    let CacheConfig { layers, kv_heads, head_dim, value_dim, is_latent, storage, .. } = *config;
    let storage = STORAGES.iter().position(|&known| known == storage);
    [storage.expect("all are listed"), layers, kv_heads, head_dim, value_dim, is_latent.into()]
}

pub(super) fn check_shape(saved: [usize; 6], config: &CacheConfig) -> Result<()> {
    let [storage, sizes @ .., is_latent] = saved;
    let [_, own_sizes @ .., _] = shape_numbers(config);
    let storage = *STORAGES.get(storage).ok_or_else(|| {
        error(
            ErrorKind::Format,
            format_args!("the saved sequence has the unknown storage {storage}"),
        )
    })?;
    ensure!(
        storage == config.storage,
        Parameter,
        "the saved sequence is in {storage:?}, but the cache is in {:?}",
        config.storage
    );
    ensure!(
        sizes == own_sizes,
        Shape,
        "the saved sequence has [layers, kv_heads, head_dim, value_dim] of {sizes:?}, but the cache has {own_sizes:?}"
    );
    ensure!(
        is_latent == usize::from(config.is_latent),
        Parameter,
        "only one of the saved sequence and the cache is latent"
    );
    Ok(())
}

/// Whether a layer holds keys, and then its shape.
pub(super) fn layer_numbers(layers: &Layers, layer: usize) -> [usize; 4] {
    let shape = layers.find(layer).map(|slot| layers.layout(slot).config.head_shape());
    shape.map_or([0; 4], |[kv_heads, head_dim, value_dim]| [1, kv_heads, head_dim, value_dim])
}

/// A position, and the window that goes with it.
pub(super) fn span_numbers(position: usize, window: Option<Window>) -> [usize; 4] {
    window.map_or([position, 0, 0, 0], |Window { left, margin }| [position, 1, left, margin])
}

pub(super) fn span_of([position, has_window, left, margin]: [usize; 4]) -> (usize, Option<Window>) {
    (position, (has_window != 0).then_some(Window { left, margin }))
}
