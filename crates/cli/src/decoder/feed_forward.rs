//! A layer's gated network, or its mixture of them.

use anyhow::Result;
use tilewise_primitives::{
    Function, Gemm, Linear, Op, Operand, Routing, Softmax, View, ViewMut, combine_in_place, gated,
    top_k_rows,
};

use super::Settings;
use super::buffer::Buffer;
use super::settings::Experts;
use crate::loader::{Activations, Biases, Loader, Precision};
use crate::rows::{add_projection, project};

pub(super) enum FeedForward {
    Dense(Dense),
    Mixture(Mixture),
}

pub(super) struct Dense {
    gate_and_up: Linear,
    down: Linear,
    /// For a shared expert: the one output whose sigmoid scales the result.
    share: Option<Linear>,
}

pub(super) struct Mixture {
    experts: Experts,
    router: Linear,
    gate: Linear,
    up: Linear,
    down: Linear,
    /// An expert that every token goes to.
    shared: Option<Dense>,
}

#[derive(Default)]
pub(super) struct Scratch {
    /// Attention borrows these three.
    pub(super) projected: Buffer,
    pub(super) mixed: Buffer,
    pub(super) convolved: Buffer,
    expert_ids: Vec<u32>,
    expert_weights: Buffer,
    routing: Routing,
}

impl FeedForward {
    pub(super) fn load(
        settings: &Settings,
        loader: &Loader<'_>,
        prefix: &str,
        layer: usize,
    ) -> Result<Self> {
        let Settings { names, hidden, intermediate, mlp_biases, .. } = *settings;
        let dense = |[gate, up, down]: [&str; 3], width: usize, share| -> Result<_> {
            Ok(Dense {
                gate_and_up: loader.load(
                    prefix,
                    &[(gate, width), (up, width)],
                    hidden,
                    mlp_biases,
                )?,
                down: loader.load(prefix, &[(down, hidden)], width, mlp_biases)?,
                share,
            })
        };
        let Some(experts) = settings.experts[layer] else {
            return dense(names.gate_up_down, intermediate, None).map(Self::Dense);
        };
        let Experts { count, width, .. } = experts;
        let [gate, up, down] = names.experts;
        // The router is tiny, and an error in it sends a token to the wrong expert.
        let exactly = Loader::new(loader.weights, Precision::Stored, Activations::F32);
        let shared = |width: usize| {
            let share =
                exactly.load(prefix, &[(names.shared_expert_gate, 1)], hidden, Biases::None)?;
            dense(names.shared_expert, width, Some(share))
        };
        Ok(Self::Mixture(Mixture {
            experts,
            shared: experts.shared_width.map(shared).transpose()?,
            router: exactly.load(prefix, &[(names.router, count)], hidden, Biases::None)?,
            gate: loader.load_experts(prefix, gate, [count, width, hidden])?,
            up: loader.load_experts(prefix, up, [count, width, hidden])?,
            down: loader.load_experts(prefix, down, [count, hidden, width])?,
        }))
    }

    /// Adds the network's result for each row of `x` to `out`.
    pub(super) fn add_to(
        &self,
        activation: Function,
        x: &[f32],
        out: &mut [f32],
        scratch: &mut Scratch,
    ) -> Result<()> {
        match self {
            Self::Dense(dense) => dense.add_to(activation, x, out, scratch),
            Self::Mixture(mixture) => mixture.add_to(activation, x, out, scratch),
        }
    }
}

impl Dense {
    fn add_to(
        &self,
        activation: Function,
        x: &[f32],
        out: &mut [f32],
        scratch: &mut Scratch,
    ) -> Result<()> {
        let tokens = x.len() / self.gate_and_up.inputs();
        let width = self.down.inputs();
        let both = scratch.projected.rows(tokens, 2 * width)?;
        let mixed = scratch.mixed.rows(tokens, width)?;
        project(&self.gate_and_up, Gemm::new(), x, both)?;
        let both = View::new(both, &[tokens, 2, width])?;
        let gates = both.selected(1, 0)?;
        gated(activation, gates, both.selected(1, 1)?, ViewMut::new(mixed, gates.shape())?)?;
        if let Some(share) = &self.share {
            let shares = scratch.expert_weights.rows(tokens, 1)?;
            project(share, Gemm::new().activation(Function::Sigmoid), x, shares)?;
            combine_in_place(Op::Mul, mixed, Operand::PerRow(shares))?;
        }
        add_projection(&self.down, mixed, out)
    }
}

impl Mixture {
    fn add_to(
        &self,
        activation: Function,
        x: &[f32],
        out: &mut [f32],
        scratch: &mut Scratch,
    ) -> Result<()> {
        let Experts { chosen, width, .. } = self.experts;
        let hidden = self.router.inputs();
        let tokens = x.len() / hidden;
        let slots = tokens * chosen;
        if let Some(shared) = &self.shared {
            shared.add_to(activation, x, out, scratch)?;
        }
        self.route(x, scratch)?;
        let Scratch { projected, mixed, expert_weights, routing, .. } = scratch;

        let x = View::new(x, &[tokens, hidden])?;
        let shape = [slots, width];
        let (gates, ups) = projected.rows(slots, 2 * width)?.split_at_mut(slots * width);
        for (layer, out) in [(&self.gate, &mut *gates), (&self.up, &mut *ups)] {
            layer.run_routed(x, routing, ViewMut::new(out, &shape)?)?;
        }
        let mut mixed = ViewMut::new(mixed.rows(slots, width)?, &shape)?;
        gated(activation, View::new(gates, &shape)?, View::new(ups, &shape)?, mixed.reborrow())?;

        let mut results = ViewMut::new(projected.rows(slots, hidden)?, &[slots, hidden])?;
        self.down.run_grouped(mixed.as_view(), routing, results.reborrow())?;
        let weights = expert_weights.rows(tokens, chosen)?;
        Ok(routing.scatter_add(results.as_view(), weights, ViewMut::new(out, x.shape())?)?)
    }

    /// Leaves the routing, and the weight of each choice, in `scratch`.
    fn route(&self, x: &[f32], scratch: &mut Scratch) -> Result<()> {
        let Experts { count, chosen, renormalizes, .. } = self.experts;
        let tokens = x.len() / self.router.inputs();
        let scores = scratch.projected.rows(tokens, count)?;
        project(&self.router, Gemm::new(), x, scores)?;
        let mut scores = ViewMut::new(scores, &[tokens, count])?;
        Softmax::new().run_in_place(scores.reborrow())?;

        let weights = scratch.expert_weights.rows(tokens, chosen)?;
        let ids = &mut scratch.expert_ids;
        ids.resize(weights.len(), 0);
        top_k_rows(scores.as_view(), ids, ViewMut::new(weights, &[tokens, chosen])?)?;
        if renormalizes {
            for row in weights.chunks_exact_mut(chosen) {
                let total: f32 = row.iter().sum();
                row.iter_mut().for_each(|weight| *weight /= total);
            }
        }
        Ok(scratch.routing.assign(ids, chosen, count)?)
    }
}
