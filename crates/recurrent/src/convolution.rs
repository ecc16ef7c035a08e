//! The depthwise causal convolution.

use std::ops::Range;

use tilewise_dtypes::internal::{same_len, same_shape};
use tilewise_dtypes::{AnyFloat, Float, Result, View, ViewMut, ensure};
use tilewise_simd::{GROUP, Grouped, Lanewise, MAX_LANES, Simd, dispatch, math};
use tilewise_strided::{MatMut, MatRef, Placement, Raw, RawMut, Scratch, copy};

use crate::State;
use crate::cache::Part;
use crate::state::{Sequence, Storage};
use crate::work::{Workers, pieces, prefetch_row};

/// The channels in a task. A block's inputs and outputs are then 64 KiB, which stay in L2.
const CHANNELS: usize = 512;
/// The tokens that are widened at a time, which is one square of a transposition.
const BLOCK_TOKENS: usize = 16;
/// One more cache line between rows keeps them in different sets of L1.
const STRIDE: usize = CHANNELS + MAX_LANES;
const _: () = assert!(CHANNELS.is_multiple_of(GROUP * MAX_LANES));

/// A short convolution along the tokens, with weights of its own for each channel:
///
/// ```text
/// out[t, c] = bias[c] + Σ weight[c, j] * x[t - (taps - 1) + j, c]
/// ```
///
/// Its state is the `taps - 1` inputs before the first token. Outputs are bit-identical for any
/// threads, batch or chunking.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct CausalConv<'a> {
    weight: Raw<'a>,
    bias: Option<MatRef<'a>>,
    has_swish: bool,
}

impl<'a> CausalConv<'a> {
    /// `weight` is `[channels, taps]`, and the last tap meets the current token. Decoding is fastest
    /// if it is the transposed view of `[taps, channels]`.
    pub fn new<T: AnyFloat>(weight: View<'a, T>) -> Self {
        Self { weight: Raw::new(weight), bias: None, has_swish: false }
    }

    /// Adds one value to each channel.
    pub fn bias<T: Float>(self, bias: &'a [T]) -> Self {
        Self { bias: Some(MatRef::row(bias)), ..self }
    }

    /// Applies `x * sigmoid(x)`, also called SiLU, at the end.
    pub fn swish(self) -> Self {
        Self { has_swish: true, ..self }
    }

    /// Convolves `x` of `[tokens, channels]` into `out` of the same shape, and moves the state on.
    ///
    /// # Errors
    ///
    /// If a shape is wrong, a handle is stale, a cache is full, or memory runs out. Nothing is
    /// written then.
    pub fn run<'s, T: AnyFloat, U: AnyFloat>(
        &self,
        x: View<'_, T>,
        state: impl Into<State<'s>>,
        out: ViewMut<'_, U>,
    ) -> Result<()> {
        self.run_raw(&Raw::new(x), state.into(), RawMut::new(out))
    }

    fn run_raw(&self, x: &Raw<'_>, state: State<'_>, out: RawMut<'_>) -> Result<()> {
        let shape = self.weight.shape();
        ensure!(
            shape.len() == 2 && shape[1] > 0,
            Shape,
            "weight has shape {shape:?}, but [channels, at least 1 tap] is expected"
        );
        let (channels, taps, tokens) =
            (shape[0], shape[1], x.shape().first().copied().unwrap_or(0));
        same_shape("x", x.shape(), &[tokens, channels])?;
        same_shape("out", out.shape(), x.shape())?;
        same_len("bias", self.bias.map_or(channels, |bias| bias.shape()[1]), channels)?;

        let work = tokens.saturating_mul(channels).saturating_mul(taps);
        Workers::lend(
            work,
            ChannelTask::bytes(if channels == 0 { 1 } else { taps }),
            |mut workers| {
                state.with_sequences(
                    Part::Convolution,
                    &[taps - 1, channels],
                    tokens,
                    &mut |storage, sequences| {
                        let tasks =
                            if sequences.is_empty() { 0 } else { channels.div_ceil(CHANNELS) };
                        workers.run(tasks, &|scratch, index| {
                            let mut task = ChannelTask::new(
                                self,
                                index * CHANNELS..channels.min((index + 1) * CHANNELS),
                                scratch,
                            );
                            for sequence in sequences {
                                // SAFETY: this function owns the output and the states, and each index runs
                                // once, with channels of its own.
                                unsafe { task.run(x, &out, storage, sequence) };
                            }
                        });
                    },
                )
            },
        )
    }
}

type ChannelRow = [f32; STRIDE];

/// Some channels of every sequence, as rows of `f32` in a worker's scratch.
struct ChannelTask<'a> {
    channels: Range<usize>,
    has_swish: bool,
    bias: &'a ChannelRow,
    /// One row for each tap.
    weights: &'a [ChannelRow],
    /// The `taps - 1` inputs before a block, and then the block's.
    inputs: &'a mut [ChannelRow],
    outputs: &'a mut [ChannelRow],
}

impl<'a> ChannelTask<'a> {
    fn bytes(taps: usize) -> usize {
        Scratch::bytes_for::<ChannelRow>(taps.saturating_add(BLOCK_TOKENS).saturating_mul(2))
    }

    fn new(conv: &CausalConv<'_>, channels: Range<usize>, mut scratch: Scratch<'a>) -> Self {
        let taps = conv.weight.shape()[1];
        let all = scratch.take::<ChannelRow>(2 * (taps + BLOCK_TOKENS));
        if channels.len() < CHANNELS {
            // Whole groups of vectors are computed, and old contents could be subnormal.
            all.fill([0.0; STRIDE]);
        }
        let (bias, rest) = all.split_at_mut(1);
        let (weights, rest) = rest.split_at_mut(taps);
        let (inputs, outputs) = rest.split_at_mut(taps - 1 + BLOCK_TOKENS);
        let weight = conv.weight.matrix(Placement::matrix_of(&conv.weight.layout, 0));
        load(weight.part(channels.clone(), 0..taps).transposed(), weights);
        match conv.bias {
            Some(all) => load(all.part(0..1, channels.clone()), bias),
            None => bias[0].fill(0.0),
        }
        Self { channels, has_swish: conv.has_swish, bias: &bias[0], weights, inputs, outputs }
    }

    /// # Safety
    ///
    /// Nothing else touches the task's channels of the sequence's state and output meanwhile.
    unsafe fn run(
        &mut self,
        x: &Raw<'_>,
        out: &RawMut<'_>,
        storage: &Storage<'_>,
        sequence: &Sequence,
    ) {
        // SAFETY: each of these touches only the task's channels, which it has to itself by this
        // method's safety condition.
        unsafe {
            match storage {
                Storage::Caller(states) => {
                    let (initial, state) = states.matrix(sequence.slot, 0, self.channels.clone());
                    load(initial.unwrap_or(state.as_ref()), self.inputs);
                    self.convolve(x, out, sequence.tokens.clone(), |_, _| ());
                    store(self.inputs, state);
                }
                Storage::Cached(_) if sequence.tokens.is_empty() => {}
                Storage::Cached(layer) => {
                    let (slot, len, width) =
                        (layer.slot(sequence.slot), sequence.progress.len, self.channels.len());
                    let mut ring = layer.inputs(&slot, self.channels.clone());
                    let (capacity, end) = (ring.as_ref().shape()[0], len + sequence.tokens.len());
                    for (back, row) in
                        (1..).zip(self.inputs[..self.weights.len() - 1].iter_mut().rev())
                    {
                        match len
                            .checked_sub(back)
                            .and_then(|position| ring.as_row(position % capacity))
                        {
                            Some(earlier) => row[..width].copy_from_slice(earlier),
                            None => row.fill(0.0),
                        }
                    }
                    self.convolve(x, out, sequence.tokens.clone(), |token, input| {
                        if end - (len + token) <= capacity
                            && let Some(row) = ring.as_row((len + token) % capacity)
                        {
                            row.copy_from_slice(&input[..width]);
                        }
                    });
                }
            }
        }
    }

    /// Computes some of the call's `tokens`, and leaves the last inputs where the earlier ones were.
    /// `record` gets each token's index among these, and its input.
    ///
    /// # Safety
    ///
    /// Nothing else touches the task's channels of the output for those tokens meanwhile.
    unsafe fn convolve(
        &mut self,
        x: &Raw<'_>,
        out: &RawMut<'_>,
        tokens: Range<usize>,
        mut record: impl FnMut(usize, &ChannelRow),
    ) {
        let earlier = self.weights.len() - 1;
        for block in pieces(tokens.clone(), BLOCK_TOKENS) {
            let of = |layout, tokens: Range<usize>| {
                Placement::matrix_of(layout, 0).part(tokens, self.channels.clone())
            };
            let [input, next] =
                [block.clone(), block.end..tokens.end.min(block.end + BLOCK_TOKENS)]
                    .map(|tokens| x.matrix(of(&x.layout, tokens)));
            // SAFETY: the task has these elements to itself, by this method's safety condition, and
            // `ViewMut` checked that the output does not overlap itself.
            let output = unsafe { out.matrix(of(out.layout(), block.clone())) };
            load(input, &mut self.inputs[earlier..]);
            dispatch!(|s| self.multiply(s, block.len(), &[next, output.as_ref()]));
            store(self.outputs, output);
            block
                .clone()
                .zip(&self.inputs[earlier..])
                .for_each(|(token, input)| record(token - tokens.start, input));
            self.inputs.copy_within(block.len()..block.len() + earlier, 0);
        }
    }

    /// For every token, it also prefetches a row of each `upcoming` matrix.
    #[inline(always)]
    fn multiply<S: Simd>(&mut self, s: S, tokens: usize, upcoming: &[MatRef<'_>]) {
        let group = Grouped(s);
        for (token, (window, out)) in
            self.inputs.windows(self.weights.len()).zip(&mut self.outputs[..tokens]).enumerate()
        {
            upcoming.iter().for_each(|rows| prefetch_row(rows, token));
            for channel in (0..self.channels.len().min(CHANNELS)).step_by(Grouped::<S>::LANES) {
                let mut sum = group.load(&self.bias[channel..]);
                for (input, weight) in window.iter().zip(self.weights) {
                    sum = group.mul_add(
                        group.load(&weight[channel..]),
                        group.load(&input[channel..]),
                        sum,
                    );
                }
                group.store(
                    &mut out[channel..],
                    if self.has_swish { math::swish(group, sum) } else { sum },
                );
            }
        }
    }
}

fn load(matrix: MatRef<'_>, rows: &mut [ChannelRow]) {
    copy(matrix, MatMut::rows(rows.as_flattened_mut(), matrix.shape(), STRIDE));
}

fn store(rows: &[ChannelRow], matrix: MatMut<'_>) {
    copy(MatRef::rows(rows.as_flattened(), matrix.as_ref().shape(), STRIDE), matrix);
}
