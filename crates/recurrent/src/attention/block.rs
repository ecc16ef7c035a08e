//! A block of one head's tokens, as contiguous `f32` in a worker's scratch.

use std::ops::Range;

use tilewise_simd::{Simd, dispatch, each_vector, math};
use tilewise_strided::{MatMut, MatRef, Scratch, copy};

use super::LinearAttention;
use super::strip::{MAX_STRIP, Update};
use crate::cache::Log;

/// The tokens that a strip of the state takes while it stays in L1. At a key size of 128 their
/// inputs are 64 KiB, which stay in L2 for the head's other strips.
pub(super) const BLOCK_TOKENS: usize = 32;
/// A smaller decay counts as 0, since its product with a key could be subnormal.
const LEAST_DECAY: f32 = 1.0 / (1_u128 << 64) as f32;

#[derive(Clone, Copy, Default)]
pub(super) struct Sizes {
    pub(super) key_dim: usize,
    /// The task's columns.
    pub(super) value_dim: usize,
}

impl Sizes {
    /// The elements between rows of values: whole strips.
    pub(super) fn value_stride(self) -> usize {
        self.value_dim.next_multiple_of(MAX_STRIP)
    }
}

/// The caller's rows for a block, each as `[tokens, dim]`.
pub(super) struct Inputs<'a> {
    pub(super) queries: MatRef<'a>,
    pub(super) keys: MatRef<'a>,
    pub(super) values: MatRef<'a>,
    pub(super) log_decay: MatRef<'a>,
    pub(super) factors: Option<MatRef<'a>>,
}

/// The state that a block starts from.
#[derive(Clone, Copy)]
pub(super) enum Origin<'a> {
    Zeros,
    /// The one that it writes.
    Same,
    Other(MatRef<'a>),
}

impl Origin<'_> {
    pub(super) fn copy_to(self, state: MatMut<'_>) {
        match self {
            Self::Zeros => copy(MatRef::zeros(state.as_ref().shape()), state),
            Self::Same => {}
            Self::Other(other) => copy(other, state),
        }
    }
}

pub(super) struct TokenBlock<'a> {
    pub(super) sizes: Sizes,
    pub(super) tokens: usize,
    /// Each as `[token][key_dim]`. The queries are scaled, and a single decay is repeated.
    pub(super) queries: &'a mut [f32],
    pub(super) keys: &'a mut [f32],
    pub(super) decays: &'a mut [f32],
    /// The keys times the decays, which the delta rule multiplies by the state before it decays.
    pub(super) decayed_keys: &'a mut [f32],
    /// Each as `[token][value_stride]`. Running the block turns each `v` into its `d`.
    pub(super) values: &'a mut [f32],
    pub(super) outputs: &'a mut [f32],
    /// For each token: its beta or step size, and whether any of its decays is below 1.
    pub(super) factors: [f32; BLOCK_TOKENS],
    pub(super) is_decaying: [bool; BLOCK_TOKENS],
    /// One strip of the state.
    pub(super) strip: &'a mut [f32],
}

impl<'a> TokenBlock<'a> {
    pub(super) fn bytes(sizes: Sizes) -> usize {
        let bytes = |rows: usize, len: usize| Scratch::bytes_for::<f32>(len.saturating_mul(rows));
        4 * bytes(BLOCK_TOKENS, sizes.key_dim)
            + 2 * bytes(BLOCK_TOKENS, sizes.value_stride())
            + bytes(MAX_STRIP, sizes.key_dim)
    }

    pub(super) fn new(mut scratch: Scratch<'a>, sizes: Sizes) -> Self {
        let [queries, keys, decays, decayed_keys] =
            [(); 4].map(|()| scratch.take(BLOCK_TOKENS * sizes.key_dim));
        let [values, outputs] = [(); 2].map(|()| scratch.take(BLOCK_TOKENS * sizes.value_stride()));
        let (factors, is_decaying, strip) =
            ([1.0; _], [false; _], scratch.take(MAX_STRIP * sizes.key_dim));
        Self {
            sizes,
            tokens: 0,
            queries,
            keys,
            decays,
            decayed_keys,
            values,
            outputs,
            factors,
            is_decaying,
            strip,
        }
    }

    /// Widens, normalises and scales the inputs.
    pub(super) fn load(&mut self, rule: &LinearAttention, inputs: &Inputs<'_>, update: Update) {
        let key_dim = self.sizes.key_dim;
        let shape @ [tokens, _] = inputs.keys.shape();
        self.tokens = tokens;
        copy(inputs.queries, MatMut::rows(self.queries, shape, key_dim));
        copy(inputs.keys, MatMut::rows(self.keys, shape, key_dim));
        copy(
            inputs.values,
            MatMut::rows(self.values, inputs.values.shape(), self.sizes.value_stride()),
        );
        if let Some(factors) = inputs.factors {
            copy(factors.transposed(), MatMut::row(&mut self.factors[..tokens]));
        }
        let decays_per_token = inputs.log_decay.shape()[1].min(key_dim);
        let log_decay = inputs.log_decay.part(0..tokens, 0..decays_per_token);
        copy(log_decay, MatMut::rows(self.decays, log_decay.shape(), decays_per_token));
        dispatch!(|s| exponentiate(s, &mut self.decays[..tokens * decays_per_token]));
        self.complete(decays_per_token);

        let scale = rule.scale.unwrap_or(1.0 / (key_dim as f32).sqrt());
        dispatch!(|s| for token in 0..tokens {
            let row = token * key_dim..(token + 1) * key_dim;
            normalize(s, &mut self.queries[row.clone()], rule.epsilon, scale);
            let keys = &mut self.keys[row.clone()];
            normalize(s, keys, rule.epsilon, 1.0);
            if update == Update::Delta {
                let (decays, decayed) = (&self.decays[row.clone()], &mut self.decayed_keys[row]);
                decayed
                    .iter_mut()
                    .zip(&*keys)
                    .zip(decays)
                    .for_each(|((out, key), decay)| *out = key * decay);
            }
        });
    }

    /// Repeats single decays along their rows, and zeroes the padding of the values.
    fn complete(&mut self, decays_per_token: usize) {
        let Sizes { key_dim, value_dim } = self.sizes;
        dispatch!(|_s| for token in (0..self.tokens).rev() {
            let given = &self.decays[token * decays_per_token..][..decays_per_token];
            self.is_decaying[token] = given.iter().any(|&decay| decay < 1.0);
            if let &[decay] = given {
                self.decays[token * key_dim..][..key_dim].fill(decay);
            }
            let stride = self.sizes.value_stride();
            self.values[token * stride..][value_dim..stride].fill(0.0);
        });
    }

    pub(super) fn store(&self, out: MatMut<'_>) {
        copy(MatRef::rows(self.outputs, out.as_ref().shape(), self.sizes.value_stride()), out);
    }

    /// Logs the update of each token that has run. The first is at `position`.
    pub(super) fn write_log(&self, log: &mut Log<'_>, position: usize) {
        let Sizes { key_dim, value_dim } = self.sizes;
        for token in 0..self.tokens {
            let [key, decays] =
                [&self.keys, &self.decays].map(|rows| &rows[token * key_dim..][..key_dim]);
            log.write(
                position + token,
                key,
                decays,
                &self.values[token * self.sizes.value_stride()..][..value_dim],
            );
        }
    }

    /// Makes this the block of the updates at some `positions`.
    pub(super) fn read_log(&mut self, log: &Log<'_>, positions: Range<usize>) {
        let Sizes { key_dim, value_dim } = self.sizes;
        self.tokens = positions.len();
        for (token, position) in positions.enumerate() {
            let [key, decays, delta] = log.read(position);
            self.keys[token * key_dim..][..key_dim].copy_from_slice(key);
            self.decays[token * decays.len()..][..decays.len()].copy_from_slice(decays);
            self.values[token * self.sizes.value_stride()..][..value_dim].copy_from_slice(delta);
        }
        self.complete(log.decays_per_token());
    }
}

#[inline(always)]
fn exponentiate<S: Simd>(s: S, values: &mut [f32]) {
    each_vector!(S, values.len(), |lanes| {
        let decay = math::exp(s, s.max(s.splat(-64.0), s.load(&values[lanes()])));
        s.store(
            &mut values[lanes()],
            s.select(s.lt(decay, s.splat(LEAST_DECAY)), s.splat(0.0), decay),
        );
    });
}

/// Multiplies a row by `scale`, over its length if there is an `epsilon`.
#[inline(always)]
fn normalize<S: Simd>(s: S, row: &mut [f32], epsilon: Option<f32>, mut scale: f32) {
    if let Some(epsilon) = epsilon {
        let mut squares = s.splat(0.0);
        each_vector!(S, row.len(), |lanes| {
            let x = s.load(&row[lanes()]);
            squares = s.mul_add(x, x, squares);
        });
        scale /= (s.sum_lanes(squares) + epsilon).sqrt();
    }
    each_vector!(S, row.len(), |lanes| {
        let x = s.load(&row[lanes()]);
        s.store(&mut row[lanes()], x * s.splat(scale));
    });
}
