//! Memory for activations.

use anyhow::Result;

/// Grows as it is needed. New elements are NaN, so that reading what no kernel wrote cannot go unnoticed.
#[derive(Default)]
pub(super) struct Buffer(Vec<f32>);

impl Buffer {
    /// The first `rows` of `width`, with what they held before.
    pub(super) fn rows(&mut self, rows: usize, width: usize) -> Result<&mut [f32]> {
        let len = rows.saturating_mul(width);
        if self.0.len() < len {
            self.0.try_reserve_exact(len - self.0.len())?;
            self.0.resize(len, f32::NAN);
        }
        Ok(&mut self.0[..len])
    }
}
