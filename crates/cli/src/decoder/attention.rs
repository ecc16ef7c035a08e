//! One sequence's cache, and attention over it.

use std::io::{Read, Write};

use anyhow::{Result, anyhow, ensure};
use tilewise_flash_core::{
    CacheConfig, Context, ErrorKind, Heads, KvCache, Plan, Segment, SequenceId, Storage,
    Visibility, Window,
};
use tilewise_primitives::{Gemm, View, ViewMut};

use super::feed_forward::Scratch;
use super::{Decoder, Layer, Settings};
use crate::rows::project;

/// How far a layer with a window can be rolled back. Stored prompt caches depend on it.
const ROLLBACK_TOKENS: usize = 256;

pub(super) struct Attention<'a> {
    model: &'a Decoder,
    cache: KvCache,
    sequence: SequenceId,
    /// One for each of the settings' reaches.
    plans: Vec<Plan>,
    /// Those of the step's tokens.
    positions: Vec<usize>,
}

impl<'a> Attention<'a> {
    pub(super) fn new(model: &'a Decoder, storage: Storage) -> Result<Self> {
        let Settings { layers, kv_heads, head_dim, ref reaches, .. } = model.settings;
        let window =
            |&reach: &usize| Some(Window::new(reaches[reach].left?).margin(ROLLBACK_TOKENS));
        let windows = Vec::from_iter(model.settings.reach_of_layer.iter().map(window));
        let config = CacheConfig::new(layers, kv_heads, head_dim).storage(storage);
        let mut cache = KvCache::with_layer_windows(config, &windows)?;
        let plans = reaches.iter().map(|_| Plan::default()).collect();
        Ok(Self { model, sequence: cache.create()?, cache, plans, positions: Vec::new() })
    }

    pub(super) fn save(&self, writer: impl Write) -> Result<()> {
        Ok(self.cache.save(self.sequence, writer)?)
    }

    /// Replaces the sequence by a saved one, and returns its length.
    pub(super) fn restore(&mut self, reader: impl Read) -> Result<usize> {
        let restored = self.cache.restore(reader)?;
        self.cache.free(std::mem::replace(&mut self.sequence, restored))?;
        Ok(self.cache.positions(restored)?.end)
    }

    /// Keeps `len` tokens, or none if a window has left them behind, and says how many.
    pub(super) fn roll_back(&mut self, len: usize) -> Result<usize> {
        let Err(error) = self.cache.truncate(self.sequence, len) else { return Ok(len) };
        ensure!(error.kind() == ErrorKind::DroppedKeys, error);
        self.roll_back(0)
    }

    pub(super) fn start_step(&mut self, tokens: usize) -> Result<()> {
        let start = self.cache.positions(self.sequence)?.end;
        self.positions.clear();
        self.positions.extend(start..start + tokens);
        self.replan(tokens)
    }

    /// Plans for the step's last `queries`.
    pub(super) fn replan(&mut self, queries: usize) -> Result<()> {
        let Settings { heads, kv_heads, head_dim, ref reaches, .. } = self.model.settings;
        let keys = self.positions[0] + self.positions.len();
        for (plan, reach) in self.plans.iter_mut().zip(reaches) {
            let segment = Segment::new(queries, keys, Visibility::window(reach.left, Some(0)));
            plan.rebuild(Heads::new(heads, kv_heads, head_dim), &[segment])?;
        }
        Ok(())
    }

    /// Leaves the queries in `scratch`, and the keys and values in the cache.
    pub(super) fn project(
        &mut self,
        index: usize,
        layer: &Layer,
        x: &[f32],
        scratch: &mut Scratch,
    ) -> Result<()> {
        let settings = &self.model.settings;
        let shape @ [tokens, all_heads, head_dim] = self.qkv_shape();
        let qkv = scratch.projected.rows(tokens, all_heads * head_dim)?;
        project(&layer.qkv, Gemm::new(), x, qkv)?;

        let mut qkv = ViewMut::new(qkv, &shape)?;
        let queries = 0..settings.heads;
        let keys = queries.end..queries.end + settings.kv_heads;
        let values = keys.end..all_heads;
        for (weight, heads) in layer.head_norms.iter().flatten().zip([queries, keys.clone()]) {
            settings.norm(weight).run_in_place(qkv.reborrow().narrowed(1, heads)?)?;
        }
        let rotary = &settings.reaches[settings.reach_of_layer[index]].rotary;
        rotary.run_in_place(qkv.reborrow().narrowed(1, 0..keys.end)?, &self.positions)?;
        let [keys, values] = [keys, values].map(|heads| qkv.as_view().narrowed(1, heads));
        self.cache.append(self.sequence, index, keys?, values?).map_err(|error| {
            match error.kind() {
                ErrorKind::Overflow => anyhow!(error).context(format!(
                    "layer {index} overflows the cache, so try --kv bf16 or --kv f32"
                )),
                _ => error.into(),
            }
        })
    }

    /// The results of the last `queries` that [`project`](Self::project) left.
    pub(super) fn attend<'s>(
        &mut self,
        index: usize,
        queries: usize,
        scratch: &'s mut Scratch,
    ) -> Result<&'s [f32]> {
        let Decoder { settings, scoring, .. } = self.model;
        let shape @ [tokens, all_heads, head_dim] = self.qkv_shape();
        let qkv = View::new(scratch.projected.rows(tokens, all_heads * head_dim)?, &shape)?;
        let mixed = scratch.mixed.rows(queries, settings.heads * head_dim)?;
        self.plans[settings.reach_of_layer[index]].run(
            qkv.narrowed(0, tokens - queries..tokens)?.narrowed(1, 0..settings.heads)?,
            Context::cached(&self.cache, index, &[self.sequence]),
            ViewMut::new(mixed, &[queries, settings.heads, head_dim])?,
            scoring,
        )?;
        Ok(mixed)
    }

    /// The step's tokens, all their heads, and the head size.
    fn qkv_shape(&self) -> [usize; 3] {
        let Settings { heads, kv_heads, head_dim, .. } = self.model.settings;
        [self.positions.len(), heads + 2 * kv_heads, head_dim]
    }
}
