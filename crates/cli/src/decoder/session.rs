//! One sequence on its way through a model.

use std::io::{Read, Write};

use anyhow::{Result, ensure};
use tilewise_flash_core::Storage;
use tilewise_primitives::{Gemm, Op, Operand, View, ViewMut, combine_in_place, soft_cap};

use super::attention::Attention;
use super::buffer::Buffer;
use super::feed_forward::Scratch;
use super::states::States;
use super::{Decoder, Mixer, Norms, Settings};
use crate::rows::{add_projection, project};

pub(crate) struct Session<'a> {
    pub(crate) model: &'a Decoder,
    attention: Attention<'a>,
    /// Only if the model has layers of linear attention.
    states: Option<States>,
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
        let recurrent =
            model.layers.iter().filter(|layer| matches!(layer.mixer, Mixer::DeltaNet(_))).count();
        let sizes = model.settings.delta_net.filter(|_| recurrent > 0);
        Ok(Self {
            model,
            states: sizes.map(|sizes| States::new(sizes, recurrent)).transpose()?,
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

    pub(crate) fn save(&self, mut writer: impl Write) -> Result<()> {
        self.attention.save(&mut writer)?;
        self.states.as_ref().map_or(Ok(()), |states| states.save(writer))
    }

    /// Takes up a session that was saved when it had been fed `ids`.
    pub(crate) fn restore(&mut self, ids: &[u32], mut reader: impl Read) -> Result<()> {
        let of_keys = self.attention.restore(&mut reader)?;
        let of_states = self.states.as_mut().map(|states| states.restore(reader)).transpose()?;
        for len in of_states.into_iter().chain([of_keys]) {
            ensure!(len == ids.len(), "it lists {} tokens, but holds {len}", ids.len());
        }
        self.fed = ids.into();
        Ok(())
    }

    /// Lets a later [`rewind`](Self::rewind) come back to here, however many tokens follow.
    pub(crate) fn set_checkpoint(&mut self) -> Result<()> {
        self.states.as_mut().map_or(Ok(()), States::set_checkpoint)
    }

    /// Rolls back to the longest start of `ids` that is in the cache, and returns the rest, which
    /// has at least the last token.
    pub(crate) fn rewind<'i>(&mut self, ids: &'i [u32]) -> Result<&'i [u32]> {
        let pairs = self.fed.iter().zip(&ids[..ids.len() - 1]);
        let shared = pairs.take_while(|(old, new)| old == new).count();
        let shared = self.states.as_mut().map_or(Ok(shared), |states| states.roll_back(shared))?;
        // No family has both windows and states, so this keeps all that the states do.
        let shared = self.attention.roll_back(shared)?;
        self.fed.truncate(shared);
        Ok(&ids[shared..])
    }

    /// Takes in one more chunk, of at least one token.
    pub(crate) fn feed(&mut self, ids: &[u32]) -> Result<()> {
        self.feed_keeping(ids, 1)
    }

    /// The same, for [`logits`](Self::logits) after each of the last `kept` tokens.
    pub(crate) fn feed_keeping(&mut self, ids: &[u32], kept: usize) -> Result<()> {
        let Self { model, attention, states, normed, branch, scratch, .. } = self;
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
            // Past the last layer's keys and values, or its state, only the kept tokens matter.
            let wanted = if index + 1 == model.layers.len() { kept } else { ids.len() };
            let mixed = match (&layer.mixer, &mut *states) {
                (Mixer::Softmax(projections), _) => {
                    attention.project(index, projections, x, scratch)?;
                    if wanted < ids.len() {
                        attention.replan(wanted)?;
                    }
                    attention.attend(index, wanted, scratch)?
                }
                (Mixer::DeltaNet(net), Some(states)) => &net.mix(settings, x, states, scratch)?
                    [(ids.len() - wanted) * layer.attention_out.inputs()..],
                (Mixer::DeltaNet(_), None) => unreachable!("a session has states for such layers"),
            };
            if wanted < ids.len() {
                stream.copy_within((ids.len() - wanted) * hidden.., 0);
                stream = &mut stream[..wanted * hidden];
            }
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
