//! The machine that is simulated.

use crate::Result;
use crate::fault::require;

/// The size and speed of a chip. The default is a Mk2 at the clock of a C600 card.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Target {
    pub(crate) tiles: usize,
    pub(crate) tile_bytes: usize,
    pub(crate) workers: usize,
    pub(crate) clock_hz: f64,
}

impl Default for Target {
    fn default() -> Self {
        Self::mk2()
    }
}

impl Target {
    /// 1,472 tiles, each with 624 KiB and six workers, at 1.5 GHz.
    pub const fn mk2() -> Self {
        Self { tiles: 1472, tile_bytes: 624 * 1024, workers: 6, clock_hz: 1.5e9 }
    }

    /// Sets the number of tiles, from 1 to 2^20.
    pub const fn tiles(self, tiles: usize) -> Self {
        Self { tiles, ..self }
    }

    /// Sets the memory for variables on each tile, up to 1 GiB. Code takes none of it.
    pub const fn tile_bytes(self, tile_bytes: usize) -> Self {
        Self { tile_bytes, ..self }
    }

    /// Sets the workers on each tile, from 1 to 64.
    pub const fn workers(self, workers: usize) -> Self {
        Self { workers, ..self }
    }

    /// Sets the clock, which only turns cycles into the times of a trace.
    pub const fn clock_hz(self, clock_hz: f64) -> Self {
        Self { clock_hz, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Self { tiles, tile_bytes, workers, clock_hz } = *self;
        require!((1..=1 << 20).contains(&tiles), "tiles is {tiles}, but 1 to 2^20 is expected");
        require!(tile_bytes <= 1 << 30, "tile_bytes is {tile_bytes}, but at most 2^30 is expected");
        require!((1..=64).contains(&workers), "workers is {workers}, but 1 to 64 is expected");
        require!(
            (clock_hz.is_finite() && clock_hz >= 1.0),
            "clock_hz is {clock_hz}, but a finite rate of at least 1 is expected"
        );
        Ok(())
    }
}
