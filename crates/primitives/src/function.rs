//! The element-wise functions.

use tilewise_simd::{Grouped, Simd, dispatch, math};

use crate::rows::InOut;

/// A function of one float, computed in `f32`.
///
/// Error bounds hold for all 2^32 inputs on every tier. With FMA, which only the portable tier on
/// x86 lacks, `Exp`, `Log` and `Tanh` are within 1 ULP. *Mixed* means at most
/// `4e-7 * (|exact| + 1/4)`. NaN gives NaN, and the activations take their limits at the infinities.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Function {
    /// `e^x`, within 2 ULP.
    Exp,
    /// The natural logarithm, within 2 ULP.
    Log,
    /// The sine, within 2 ULP.
    Sin,
    /// The cosine, within 2 ULP.
    Cos,
    /// The hyperbolic tangent, within 2 ULP and never beyond ±1.
    Tanh,
    /// The error function, within 2 ULP.
    Erf,
    /// `max(x, 0)`, exactly.
    Relu,
    /// `1 / (1 + e^-x)`; mixed.
    Sigmoid,
    /// `x * sigmoid(x)`, also called SiLU; mixed.
    Swish,
    /// `x * (1 + erf(x / √2)) / 2`; mixed.
    Gelu,
    /// `x * (1 + tanh(√(2/π) * (x + 0.044715 x³))) / 2`; mixed.
    GeluTanh,
    /// `x * sigmoid(1.702 x)`; mixed.
    GeluSigmoid,
    /// `ln(1 + e^x)`; mixed.
    Softplus,
    /// `max(x, 0)²`, rounded once.
    SquaredRelu,
}

impl Function {
    pub(crate) fn apply(self, data: InOut<'_>) {
        macro_rules! on_lanes {
            ($function:path) => {
                on_lanes!($function, $function)
            };
            ($function:path, $on_group:path) => {{
                #[inline(always)]
                fn kernel<S: Simd>(s: S, data: InOut<'_>) {
                    for mut data in data.split_at_line() {
                        while data.len() >= Grouped::<S>::LANES {
                            let y = $on_group(Grouped(s), Grouped(s).load(data.input()));
                            Grouped(s).store(data.output(), y);
                            data.skip(Grouped::<S>::LANES);
                        }
                        while data.len() > 0 {
                            let y = $function(s, s.load(data.input()));
                            s.store(data.output(), y);
                            data.skip(S::LANES);
                        }
                    }
                }
                dispatch!(|s| kernel(s, data))
            }};
        }
        match self {
            Self::Exp => on_lanes!(math::exp),
            Self::Log => on_lanes!(math::log),
            Self::Sin => on_lanes!(math::sin, math::grouped_sin),
            Self::Cos => on_lanes!(math::cos, math::grouped_cos),
            Self::Tanh => on_lanes!(math::tanh),
            Self::Erf => on_lanes!(math::erf),
            Self::Relu => on_lanes!(math::relu),
            Self::Sigmoid => on_lanes!(math::sigmoid),
            Self::Swish => on_lanes!(math::swish),
            Self::Gelu => on_lanes!(math::gelu),
            Self::GeluTanh => on_lanes!(math::gelu_tanh),
            Self::GeluSigmoid => on_lanes!(math::gelu_sigmoid),
            Self::Softplus => on_lanes!(math::softplus),
            Self::SquaredRelu => on_lanes!(math::squared_relu),
        }
    }
}
