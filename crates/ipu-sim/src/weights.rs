//! What the AMP unit holds while rows stream through it.

pub(crate) const SIDE: usize = 16;
pub(crate) const PANEL: usize = SIDE * SIDE;

/// A weight panel, as `[inner][channel]`.
pub(crate) type AmpWeights = [[f32; SIDE]; SIDE];
