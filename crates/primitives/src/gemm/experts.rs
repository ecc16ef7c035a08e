//! Multiplying each expert's rows by its own weights, all in one call.

use tilewise_dtypes::internal::same_shape;
use tilewise_dtypes::{AnyFloat, Result, View, ViewMut, ensure};
use tilewise_strided::{Raw, RawMut};

use super::float::multiply;
use super::problem::{Groups, Problem};
use super::{Gemm, PackedMatrix};
use crate::Routing;
use crate::copy::matrix_shape;

impl Gemm<'_> {
    /// Multiplies each token by the weights of each expert that it chose. `a` is `[tokens, k]`, and
    /// `c` is `[slots, n]`, as [`Routing`] shows.
    ///
    /// `b` has the experts side by side, as `[k, experts * n]`. That is how weights of
    /// `[experts, n, k]` are packed, a GGUF file's included. A bias is as long as `b` is wide.
    /// Each row has the bits that [`run`](Self::run) gives it on its expert's weights alone.
    ///
    /// # Errors
    ///
    /// As [`run`](Self::run).
    pub fn run_routed<A: AnyFloat, C: AnyFloat>(
        &self,
        a: View<'_, A>,
        routing: &Routing,
        b: &PackedMatrix,
        c: ViewMut<'_, C>,
    ) -> Result<()> {
        self.on_groups(Raw::new(a), Some(&routing.sources), routing, b, RawMut::new(c))
    }

    /// Like [`run_routed`](Self::run_routed), for an expert's later layers: `a` is `[slots, k]`.
    ///
    /// # Errors
    ///
    /// As [`run`](Self::run).
    pub fn run_grouped<A: AnyFloat, C: AnyFloat>(
        &self,
        a: View<'_, A>,
        routing: &Routing,
        b: &PackedMatrix,
        c: ViewMut<'_, C>,
    ) -> Result<()> {
        self.on_groups(Raw::new(a), None, routing, b, RawMut::new(c))
    }

    fn on_groups(
        &self,
        a: Raw<'_>,
        sources: Option<&[usize]>,
        routing: &Routing,
        b: &PackedMatrix,
        c: RawMut<'_>,
    ) -> Result<()> {
        let Routing { tokens, experts, .. } = *routing;
        let slots = routing.sources.len();
        let [k, width] = b.shape();
        let [_, n] = matrix_shape("c", c.shape())?;
        same_shape("a", a.shape(), &[if sources.is_some() { tokens } else { slots }, k])?;
        same_shape("c", c.shape(), &[slots, n])?;
        ensure!(
            n.checked_mul(experts) == Some(width),
            Shape,
            "b has {width} columns, but c has {n} for each of {experts} experts"
        );
        let groups = Groups::Experts(&routing.chosen);
        let problem = Problem { b: b.as_b(), c, groups, sources, n, k };
        let epilogue = self.epilogue_for(&problem)?;
        let choice = self.rounding.unwrap_or_default().product_with(&problem.b)?;
        multiply(choice, &a, problem, &epilogue)
    }
}
