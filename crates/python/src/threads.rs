//! Where a call's tasks run.

use std::process;
use std::sync::{Arc, PoisonError};

use pyo3::prelude::*;
use tilewise_flash_core::{Executor, Team, with_executor};

use crate::error::{Error, Result};
use crate::fork::detach;
use crate::openmp::OpenMp;

/// The most that a kernel uses.
const MAX_THREADS: usize = 256;

/// How many threads to use, and whether they should be those of PyTorch's OpenMP.
#[derive(Clone, Copy, FromPyObject)]
pub(crate) struct Threads(usize, bool);

impl Threads {
    pub(crate) const ONE: Self = Self(1, false);

    /// Runs `job` without the GIL.
    pub(crate) fn run<R: Send>(
        self,
        py: Python<'_>,
        job: impl FnOnce() -> Result<R> + Send,
    ) -> Result<R> {
        let Self(count, shares_openmp) = self;
        let count = count.clamp(1, MAX_THREADS);
        if let Some(openmp) = shares_openmp.then(|| OpenMp::find(count)).flatten() {
            return detach(py, || with_executor(&openmp, job));
        }
        let share = TeamShare { team: team(py, count)?, count };
        detach(py, || with_executor(&share, job))
    }
}

/// The process's team, with at least `count` threads. The GIL keeps a fork from finding it locked.
#[expect(clippy::disallowed_types, reason = "starting threads allocates anyway")]
fn team(_: Python<'_>, count: usize) -> Result<Arc<Team>> {
    use std::sync::Mutex;
    static TEAM: Mutex<Option<(u32, Arc<Team>)>> = Mutex::new(None);
    let mut slot = TEAM.lock().unwrap_or_else(PoisonError::into_inner);
    // A parent's threads do not exist in its fork.
    slot.take_if(|(owner, _)| *owner != process::id());
    if let Some((_, team)) = slot.as_ref().filter(|(_, team)| team.threads() >= count) {
        return Ok(Arc::clone(team));
    }
    let team = Team::new(count)
        .map_err(|error| Error::new(format!("cannot start {count} threads: {error}")))?;
    Ok(Arc::clone(&slot.insert((process::id(), Arc::new(team))).1))
}

/// The first `count` threads of a team.
struct TeamShare {
    team: Arc<Team>,
    count: usize,
}

impl Executor for TeamShare {
    fn threads(&self) -> usize {
        self.count
    }

    fn run(&self, workers: usize, step: &(dyn Fn(usize) -> bool + Sync)) {
        self.team.run(workers, step);
    }
}
