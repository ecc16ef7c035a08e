//! One sequence on its way through a model.

use std::io::{Read, Write};

use anyhow::{Result, ensure};
use tilewise_flash_core::Storage;
use tilewise_primitives::{Gemm, Op, Operand, View, ViewMut, combine_in_place, soft_cap};

use super::attention::Attention;
use super::buffer::Buffer;
use super::feed_forward::Scratch;
use super::{Decoder, Norms, Settings};
use crate::rows::{add_projection, project};

pub(crate) struct Session<'a> {
    pub(crate) model: &'a Decoder,
    attention: Attention<'a>,
    /// The tokens in the cache.
    fed: Vec<u32>,
    /// The residual stream, which starts with the `kept` tokens.
    stream: Buffer,
    kept: usize,
    normed: Buffer,
    branch: Buffer,
    scratch: Scratch,
    logits: Buffer,
}

impl<'a> Session<'a> {
    pub(crate) fn new(model: &'a Decoder, storage: Storage) -> Result<Self> {
        Ok(Self {
            model,
            attention: Attention::new(model, storage)?,
            fed: Vec::new(),
            stream: Buffer::default(),
            kept: 0,
            normed: Buffer::default(),
            branch: Buffer::default(),
            scratch: Scratch::default(),
            logits: Buffer::default(),
        })
    }

    pub(crate) fn fed(&self) -> &[u32] {
        &self.fed
    }

    pub(crate) fn save(&self, writer: impl Write) -> Result<()> {
        self.attention.save(writer)
    }

    /// Takes up a session that was saved when it had been fed `ids`.
    pub(crate) fn restore(&mut self, ids: &[u32], reader: impl Read) -> Result<()> {
        let len = self.attention.restore(reader)?;
        ensure!(len == ids.len(), "it lists {} tokens, but holds {len}", ids.len());
        self.fed = ids.into();
        Ok(())
    }

    /// Rolls back to the longest start of `ids` that is in the cache, and returns the rest, which
    /// has at least the last token.
    pub(crate) fn rewind<'i>(&mut self, ids: &'i [u32]) -> Result<&'i [u32]> {
        let pairs = self.fed.iter().zip(&ids[..ids.len() - 1]);
        let shared = self.attention.roll_back(pairs.take_while(|(old, new)| old == new).count())?;
        self.fed.truncate(shared);
        Ok(&ids[shared..])
    }

    /// Takes in one more chunk, of at least one token.
    pub(crate) fn feed(&mut self, ids: &[u32]) -> Result<()> {
        self.feed_keeping(ids, 1)
    }

    /// The same, for [`logits`](Self::logits) after each of the last `kept` tokens.
    pub(super) fn feed_keeping(&mut self, ids: &[u32], kept: usize) -> Result<()> {
        let Self { model, attention, normed, branch, scratch, .. } = self;
        let settings = &model.settings;
        let hidden = settings.hidden;
        let mut stream = self.stream.rows(ids.len(), hidden)?;
        model.embedding.gather_rows(ids, ViewMut::new(stream, &[ids.len(), hidden])?)?;
        if settings.family.is_gemma() {
            combine_in_place(Op::Mul, stream, Operand::Scalar((hidden as f32).sqrt()))?;
        }

        attention.start_step(ids.len())?;
        for (index, layer) in model.layers.iter().enumerate() {
            let x = normalize(settings, &layer.attention_norms.input, stream, normed)?;
            attention.project(index, layer, x, scratch)?;
            // Past the last keys and values, only the kept tokens matter.
            if index + 1 == model.layers.len() && ids.len() > kept {
                stream.copy_within((ids.len() - kept) * hidden.., 0);
                stream = &mut stream[..kept * hidden];
                attention.replan(kept)?;
            }
            let mixed = attention.attend(index, stream.len() / hidden, scratch)?;
            add_branch(settings, &layer.attention_norms, stream, branch, |out| {
                add_projection(&layer.attention_out, mixed, out)
            })?;

            let x = normalize(settings, &layer.feed_forward_norms.input, stream, normed)?;
            add_branch(settings, &layer.feed_forward_norms, stream, branch, |out| {
                layer.feed_forward.add_to(settings.family.activation(), x, out, scratch)
            })?;
        }
        self.fed.extend(ids);
        self.kept = kept;
        Ok(())
    }

    /// The logits for the token after each one that was kept.
    pub(crate) fn logits(&mut self) -> Result<&mut [f32]> {
        let Decoder { settings, final_norm, head, embedding, .. } = self.model;
        let stream = self.stream.rows(self.kept, settings.hidden)?;
        let x = normalize(settings, final_norm, stream, &mut self.normed)?;
        let logits = self.logits.rows(self.kept, settings.vocabulary)?;
        project(head.as_ref().unwrap_or(embedding), Gemm::new(), x, logits)?;
        if let Some(cap) = settings.logit_cap {
            soft_cap(logits, cap)?;
        }
        Ok(logits)
    }
}

fn normalize<'a>(
    settings: &Settings,
    weight: &[f32],
    x: &[f32],
    buffer: &'a mut Buffer,
) -> Result<&'a [f32]> {
    let shape = [x.len() / weight.len(), weight.len()];
    let out = buffer.rows(shape[0], shape[1])?;
    settings.norm(weight).run(View::new(x, &shape)?, ViewMut::new(out, &shape)?)?;
    Ok(out)
}

/// Has a branch add its result to the stream, by way of its output norm if it has one.
fn add_branch(
    settings: &Settings,
    norms: &Norms,
    stream: &mut [f32],
    buffer: &mut Buffer,
    add_to: impl FnOnce(&mut [f32]) -> Result<()>,
) -> Result<()> {
    let Some(weight) = &norms.output else { return add_to(stream) };
    let shape = [stream.len() / weight.len(), weight.len()];
    let branch = buffer.rows(shape[0], shape[1])?;
    branch.fill(0.0);
    add_to(branch)?;
    settings.norm(weight).run_in_place(ViewMut::new(branch, &shape)?)?;
    Ok(combine_in_place(Op::Add, stream, Operand::Slice(branch))?)
}
