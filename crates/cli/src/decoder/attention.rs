//! One sequence's cache, and attention over it.

use std::io::{Read, Write};

use anyhow::{Result, anyhow, ensure};
use tilewise_flash_core::{
    CacheConfig, Context, ErrorKind, Heads, KvCache, LayerConfig, Plan, Segment, SequenceId,
    Storage, Visibility, Window,
};
use tilewise_primitives::{Function, Gemm, Op, ViewMut, combine_view_in_place, map_view_in_place};

use super::feed_forward::Scratch;
use super::{Decoder, Projections, Settings};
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
        let own = |layer: usize| match reaches[model.settings.reach_of_layer[layer]].left {
            _ if model.settings.delta_net_of(layer).is_some() => LayerConfig::empty(),
            Some(left) => LayerConfig::new().window(Window::new(left).margin(ROLLBACK_TOKENS)),
            None => LayerConfig::new(),
        };
        let config = CacheConfig::new(layers, kv_heads, head_dim).storage(storage);
        let mut cache = KvCache::with_layers(config, &Vec::from_iter((0..layers).map(own)))?;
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
        layer: &Projections,
        x: &[f32],
        scratch: &mut Scratch,
    ) -> Result<()> {
        let settings = &self.model.settings;
        let shape @ [tokens, all_heads, head_dim] = self.qkv_shape();
        let qkv = scratch.projected.rows(tokens, all_heads * head_dim)?;
        project(&layer.qkv, Gemm::new(), x, qkv)?;

        let mut qkv = ViewMut::new(qkv, &shape)?;
        let keys = settings.projected_heads()..settings.projected_heads() + settings.kv_heads;
        let values = keys.end..all_heads;
        if let Some([of_queries, of_keys]) = &layer.head_norms {
            settings.norm(of_queries).run_in_place(part_of_queries(
                settings,
                qkv.reborrow(),
                QUERY,
            )?)?;
            settings.norm(of_keys).run_in_place(qkv.reborrow().narrowed(1, keys.clone())?)?;
        }
        let rotary = &settings.reaches[settings.reach_of_layer[index]].rotary;
        // Without gates between them, one call rotates the queries and the keys.
        let first_adjacent = if settings.family.gates_attention() {
            rotary
                .run_in_place(part_of_queries(settings, qkv.reborrow(), QUERY)?, &self.positions)?;
            keys.start
        } else {
            0
        };
        rotary
            .run_in_place(qkv.reborrow().narrowed(1, first_adjacent..keys.end)?, &self.positions)?;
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
        let qkv = ViewMut::new(scratch.projected.rows(tokens, all_heads * head_dim)?, &shape)?;
        let mut qkv = qkv.narrowed(0, tokens - queries..tokens)?;
        let mixed = scratch.mixed.rows(queries, settings.heads * head_dim)?;
        let mut out = ViewMut::new(mixed, &[queries, settings.heads, head_dim])?;
        self.plans[settings.reach_of_layer[index]].run(
            part_of_queries(settings, qkv.reborrow(), QUERY)?.as_view(),
            Context::cached(&self.cache, index, &[self.sequence]),
            out.reborrow(),
            scoring,
        )?;
        if settings.family.gates_attention() {
            let mut gates = part_of_queries(settings, qkv, GATE)?;
            map_view_in_place(Function::Sigmoid, gates.reborrow())?;
            combine_view_in_place(Op::Mul, out, gates.as_view())?;
        }
        Ok(mixed)
    }

    /// The step's tokens, all their heads, and the head size.
    fn qkv_shape(&self) -> [usize; 3] {
        let settings = &self.model.settings;
        [
            self.positions.len(),
            settings.projected_heads() + 2 * settings.kv_heads,
            settings.head_dim,
        ]
    }
}

/// Where attention is gated, each head's query is followed by its gate.
const QUERY: usize = 0;
const GATE: usize = 1;

/// The queries or the gates, as `[tokens, heads, head_dim]`.
fn part_of_queries<'v>(
    settings: &Settings,
    qkv: ViewMut<'v, f32>,
    part: usize,
) -> Result<ViewMut<'v, f32>> {
    let shape = [
        qkv.shape()[0],
        settings.heads,
        settings.projected_heads() / settings.heads,
        settings.head_dim,
    ];
    Ok(qkv.narrowed(1, 0..settings.projected_heads())?.reshaped(&shape)?.selected(2, part)?)
}
