//! Where the cycles and the memory went.

use std::fmt;

use crate::Graph;

/// Estimated tile cycles, on the slowest tile.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cycles {
    /// Running vertices, and copying within a tile.
    pub compute: u64,
    /// Sending and receiving.
    pub exchange: u64,
    /// Waiting at barriers.
    pub sync: u64,
}

impl Cycles {
    /// All three together.
    pub fn total(&self) -> u64 {
        self.compute.saturating_add(self.exchange).saturating_add(self.sync)
    }
}

impl std::iter::Sum for Cycles {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |a, b| Self {
            compute: a.compute.saturating_add(b.compute),
            exchange: a.exchange + b.exchange,
            sync: a.sync + b.sync,
        })
    }
}

/// One compute set or exchange phase that ran.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Step {
    /// The name of the compute set or the copy.
    pub name: String,
    /// What it cost.
    pub cycles: Cycles,
}

/// The steps of one run. `Display` gives a table, in which steps of one name are added up.
#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    steps: Vec<Step>,
    tile_bytes: Vec<usize>,
    tile_limit: usize,
    clock_hz: f64,
}

impl Profile {
    pub(crate) fn new(graph: &Graph) -> Self {
        Self {
            steps: Vec::new(),
            tile_bytes: graph.tile_bytes.clone(),
            tile_limit: graph.target.tile_bytes,
            clock_hz: graph.target.clock_hz,
        }
    }

    pub(crate) fn record(&mut self, name: &str, cycles: Cycles) {
        self.steps.push(Step { name: name.to_owned(), cycles });
    }

    /// The steps, in order.
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// The cycles of all steps.
    pub fn cycles(&self) -> Cycles {
        self.steps.iter().map(|step| step.cycles).sum()
    }

    /// The bytes that variables take on each tile.
    pub fn tile_bytes(&self) -> &[usize] {
        &self.tile_bytes
    }

    /// The steps as JSON in the Trace Event Format, which Perfetto opens. Each kind of cycle has a track.
    pub fn trace(&self) -> String {
        const TRACKS: [&str; 3] = ["sync", "exchange", "compute"];
        let named = |(track, name)| {
            format!(
                r#"{{"ph":"M","name":"thread_name","pid":1,"tid":{track},"args":{{"name":"{name}"}}}}"#
            )
        };
        let mut events: Vec<String> = (1..).zip(TRACKS).map(named).collect();
        let mut now = 0.0;
        for Step { name, cycles } in &self.steps {
            let escape = |c: char| {
                if c < ' ' || c == '"' || c == '\\' {
                    format!("\\u{:04x}", c as u32)
                } else {
                    c.into()
                }
            };
            let name: String = name.chars().map(escape).collect();
            for (track, count) in (1..)
                .zip([cycles.sync, cycles.exchange, cycles.compute])
                .filter(|&(_, count)| count > 0)
            {
                let microseconds = count as f64 * 1e6 / self.clock_hz;
                events.push(format!(r#"{{"ph":"X","name":"{name}","pid":1,"tid":{track},"ts":{now:.4},"dur":{microseconds:.4},"args":{{"cycles":{count}}}}}"#));
                now += microseconds;
            }
        }
        format!("{{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n{}\n]}}\n", events.join(",\n"))
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rows: Vec<(&str, Vec<Cycles>)> = Vec::new();
        for step in &self.steps {
            match rows.iter_mut().find(|(name, _)| *name == step.name) {
                Some((_, runs)) => runs.push(step.cycles),
                None => rows.push((&step.name, vec![step.cycles])),
            }
        }
        rows.push(("total", self.steps.iter().map(|step| step.cycles).collect()));
        let width = rows.iter().map(|(name, _)| name.chars().count()).max().unwrap_or(0);
        writeln!(
            f,
            "{:width$} {:>6} {:>10} {:>10} {:>10} {:>10}",
            "step", "runs", "compute", "exchange", "sync", "cycles"
        )?;
        for (name, runs) in rows {
            let sum: Cycles = runs.iter().copied().sum();
            writeln!(
                f,
                "{name:width$} {:6} {:10} {:10} {:10} {:10}",
                runs.len(),
                sum.compute,
                sum.exchange,
                sum.sync,
                sum.total()
            )?;
        }
        let (tile, most) = self
            .tile_bytes
            .iter()
            .enumerate()
            .rev()
            .max_by_key(|&(_, bytes)| bytes)
            .unwrap_or((0, &0));
        let used = self.tile_bytes.iter().filter(|&&bytes| bytes > 0).count();
        let total = self.tile_bytes.iter().sum::<usize>();
        write!(
            f,
            "memory: {total} bytes on {used} tiles; tile {tile} is fullest, with {most} of {}",
            self.tile_limit
        )
    }
}
