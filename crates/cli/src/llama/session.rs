//! One sequence on its way through a model.

use anyhow::Result;
use tilewise_flash_core::{
    CacheConfig, Context, Heads, KvCache, Plan, Segment, SequenceId, Storage, Visibility,
};
use tilewise_primitives::{Function, Gemm, Norm, RoundedRows, View, ViewMut, gated};

use super::{Layer, Llama, Settings};

pub(crate) struct Session<'a> {
    model: &'a Llama,
    cache: KvCache,
    sequence: SequenceId,
    plan: Plan,
    positions: Vec<usize>,
    /// The residual stream of the tokens that are still wanted.
    stream: Vec<f32>,
    normed: Vec<f32>,
    rounded: RoundedRows,
    projected: Vec<f32>,
    mixed: Vec<f32>,
    logits: Vec<f32>,
}

impl<'a> Session<'a> {
    /// Makes room for `tokens` in all, fed at most `chunk` at a time.
    pub(crate) fn new(
        model: &'a Llama,
        storage: Storage,
        tokens: usize,
        chunk: usize,
    ) -> Result<Self> {
        let Settings {
            layers, hidden, intermediate, heads, kv_heads, head_dim, vocabulary, ..
        } = model.settings;
        let mut cache =
            KvCache::new(CacheConfig::new(layers, kv_heads, head_dim).storage(storage))?;
        let sequence = cache.create()?;
        cache.reserve(&[(sequence, tokens)])?;
        let rows_of = |width: usize| buffer(chunk.saturating_mul(width));
        Ok(Self {
            model,
            cache,
            sequence,
            plan: Plan::default(),
            positions: Vec::new(),
            stream: rows_of(hidden)?,
            normed: rows_of(hidden)?,
            rounded: RoundedRows::new(),
            projected: rows_of((2 * intermediate).max((heads + 2 * kv_heads) * head_dim))?,
            mixed: rows_of(intermediate.max(heads * head_dim))?,
            logits: buffer(vocabulary)?,
        })
    }

    /// Takes in one more chunk, of at least one token.
    pub(crate) fn feed(&mut self, ids: &[u32]) -> Result<()> {
        self.feed_keeping(ids, 1)
    }

    /// The same, for [`logits`](Self::logits) after each of the last `kept` tokens.
    pub(super) fn feed_keeping(&mut self, ids: &[u32], kept: usize) -> Result<()> {
        let model = self.model;
        let hidden = self.model.settings.hidden;
        let start = self.cache.positions(self.sequence)?.end;
        self.positions.clear();
        self.positions.extend(start..start + ids.len());
        self.stream.resize(ids.len() * hidden, 0.0);
        let stream = ViewMut::new(&mut self.stream, &[ids.len(), hidden])?;
        model.embedding.gather(ids, stream)?;

        self.replan(ids.len(), start + ids.len())?;
        for (index, layer) in model.layers.iter().enumerate() {
            self.project(index, layer)?;
            // Past the last keys and values, only the kept tokens matter.
            if index + 1 == model.layers.len() && ids.len() > kept {
                self.stream.drain(..(ids.len() - kept) * hidden);
                self.replan(kept, start + ids.len())?;
            }
            self.attend(index, layer)?;
            self.feed_forward(layer)?;
        }
        Ok(())
    }

    /// The logits for the token after each one that was kept.
    pub(crate) fn logits(&mut self) -> Result<&mut [f32]> {
        let Llama { settings, final_norm, head, embedding, .. } = self.model;
        self.logits.resize(self.stream.len() / settings.hidden * settings.vocabulary, f32::NAN);
        let normed = normalize(settings, final_norm, &self.stream, &mut self.normed)?;
        head.as_ref().unwrap_or(embedding).run(Gemm::new(), normed, &mut self.logits)?;
        Ok(&mut self.logits)
    }

    fn replan(&mut self, queries: usize, keys: usize) -> Result<()> {
        let Settings { heads, kv_heads, head_dim, .. } = self.model.settings;
        let segment = Segment::new(queries, keys, Visibility::causal());
        Ok(self.plan.rebuild(Heads::new(heads, kv_heads, head_dim), &[segment])?)
    }

    /// The tokens of the chunk, all their heads, and the head size.
    fn qkv_shape(&self) -> [usize; 3] {
        let Settings { heads, kv_heads, head_dim, .. } = self.model.settings;
        [self.positions.len(), heads + 2 * kv_heads, head_dim]
    }

    /// Leaves the queries in `projected`, and the keys and values in the cache.
    fn project(&mut self, index: usize, layer: &Layer) -> Result<()> {
        let settings = &self.model.settings;
        let shape = self.qkv_shape();
        let qkv = &mut self.projected[..shape.iter().product()];
        let normed = normalize(settings, &layer.attention_norm, &self.stream, &mut self.normed)?;
        layer.qkv.run_with(&mut self.rounded, Gemm::new(), normed, qkv)?;

        let mut qkv = ViewMut::new(qkv, &shape)?;
        let rotated = settings.heads + settings.kv_heads;
        settings.rotary.run_in_place(qkv.reborrow().narrowed(1, 0..rotated)?, &self.positions)?;
        let keys = qkv.as_view().narrowed(1, settings.heads..rotated)?;
        let values = qkv.as_view().narrowed(1, rotated..shape[1])?;
        Ok(self.cache.append(self.sequence, index, keys, values)?)
    }

    fn attend(&mut self, index: usize, layer: &Layer) -> Result<()> {
        let Settings { hidden, heads, head_dim, .. } = self.model.settings;
        let shape @ [fed, ..] = self.qkv_shape();
        let tokens = self.stream.len() / hidden;
        let qkv = View::new(&self.projected[..shape.iter().product()], &shape)?;
        let mixed = &mut self.mixed[..tokens * heads * head_dim];
        let sequences = [self.sequence];
        self.plan.run(
            qkv.narrowed(0, fed - tokens..fed)?.narrowed(1, 0..heads)?,
            Context::cached(&self.cache, index, &sequences),
            ViewMut::new(mixed, &[tokens, heads, head_dim])?,
            &self.model.scoring,
        )?;
        layer.attention_out.add_to(mixed, &mut self.stream)
    }

    fn feed_forward(&mut self, layer: &Layer) -> Result<()> {
        let settings = &self.model.settings;
        let tokens = self.stream.len() / settings.hidden;
        let width = settings.intermediate;
        let both = &mut self.projected[..tokens * 2 * width];
        let mixed = &mut self.mixed[..tokens * width];
        let normed = normalize(settings, &layer.mlp_norm, &self.stream, &mut self.normed)?;
        layer.gate_and_up.run_with(&mut self.rounded, Gemm::new(), normed, both)?;
        let both = View::new(both, &[tokens, 2, width])?;
        let out = ViewMut::new(mixed, &[tokens, width])?;
        gated(Function::Swish, both.selected(1, 0)?, both.selected(1, 1)?, out)?;
        layer.down.add_to(mixed, &mut self.stream)
    }
}

/// Filled with NaN, so that reading what no kernel wrote cannot go unnoticed.
fn buffer(len: usize) -> Result<Vec<f32>> {
    let mut buffer = Vec::new();
    buffer.try_reserve_exact(len)?;
    buffer.resize(len, f32::NAN);
    Ok(buffer)
}

fn normalize<'a>(
    settings: &Settings,
    weight: &[f32],
    x: &[f32],
    buffer: &'a mut [f32],
) -> Result<&'a [f32]> {
    let shape = [x.len() / weight.len(), weight.len()];
    let out = &mut buffer[..x.len()];
    Norm::rms(weight, settings.epsilon).run(View::new(x, &shape)?, ViewMut::new(out, &shape)?)?;
    Ok(out)
}
