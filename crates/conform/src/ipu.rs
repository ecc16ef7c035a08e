//! Cases for the IPU's vertices, on the simulator and, for packing, through `tilewise-kv-pack`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use tilewise_ipu_sim::vertices::{
    ClearCache, CommitCache, PackCall, PackKey, PackQuery, PackValue, SelectSlot, ShiftRow, Turn,
};
use tilewise_ipu_sim::{
    ComputeSet, Graph, Mapping, Program, Scalar, Simulator, Stream, Target, Tensor, Transfer, f16,
};
use tilewise_kv_pack::ipu::{Layout, Shard};

type Buffers = BTreeMap<String, Vec<i64>>;
type Call = BTreeMap<String, i32>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Case {
    vertex: String,
    config: Option<Config>,
    calls: Vec<Call>,
    inputs: Buffers,
    before: Buffers,
    after: Buffers,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    head_dim: usize,
    padded_head_dim: usize,
    key_block_columns: usize,
}

/// An element as the case files write it.
trait Raw: Scalar {
    fn from_raw(raw: i64) -> Self;
    fn same_bits(self, raw: i64) -> bool {
        self == Self::from_raw(raw)
    }
}

impl Raw for f16 {
    fn from_raw(raw: i64) -> Self {
        Self::from_bits(raw as u16)
    }

    fn same_bits(self, raw: i64) -> bool {
        self.to_bits() == raw as u16
    }
}

impl Raw for u8 {
    fn from_raw(raw: i64) -> Self {
        raw as u8
    }
}

impl Raw for i32 {
    fn from_raw(raw: i64) -> Self {
        raw as i32
    }
}

/// The scalar fields of a call, which must be exactly `names`.
fn scalars<const N: usize>(call: &Call, names: [&str; N]) -> Result<[i32; N]> {
    ensure!(
        call.len() == N && names.iter().all(|&name| call.contains_key(name)),
        "a call has {:?}, not {names:?}",
        call.keys()
    );
    Ok(names.map(|name| call[name]))
}

struct PackFields {
    source_height: usize,
    column_offset: usize,
    rows: std::ops::Range<usize>,
    first_row: usize,
    shape: [usize; 2],
    padded: [usize; 2],
}

/// A case's buffers of one type, on tile 0.
struct Bound<'a, T> {
    stream: Stream<T>,
    buffers: BTreeMap<&'a str, (Tensor<T>, &'a [i64])>,
}

impl<'a, T: Raw> Bound<'a, T> {
    fn tensor(&mut self, graph: &mut Graph, case: &'a Case, name: &'a str) -> Result<Tensor<T>> {
        if !self.buffers.contains_key(name) {
            let values = case
                .inputs
                .get(name)
                .or(case.before.get(name))
                .with_context(|| format!("no buffer {name}"))?;
            self.buffers
                .insert(name, (graph.variable(name, values.len(), Mapping::Tile(0))?, values));
        }
        Ok(self.buffers[name].0)
    }

    fn load(&self, simulator: &mut Simulator) -> Result<()> {
        for &(tensor, values) in self.buffers.values() {
            simulator
                .push(self.stream, &Vec::from_iter(values.iter().copied().map(T::from_raw)))?;
            simulator.run(&Program::copy("in", [Transfer::from_host(self.stream, tensor)]))?;
        }
        Ok(())
    }

    fn check(&self, simulator: &mut Simulator, case: &Case) -> Result<()> {
        for (&name, &(tensor, _)) in &self.buffers {
            simulator.run(&Program::copy("out", [Transfer::to_host(tensor, self.stream)]))?;
            compare(&simulator.pull(self.stream)?, case.after.get(name).or(case.inputs.get(name)))
                .context(name.to_owned())?;
        }
        Ok(())
    }
}

fn compare<T: Raw>(got: &[T], want: Option<&Vec<i64>>) -> Result<()> {
    let want =
        want.filter(|want| want.len() == got.len()).context("no result of that length is given")?;
    got.iter()
        .zip(want)
        .position(|(got, &want)| !got.same_bits(want))
        .map_or(Ok(()), |i| bail!("element {i} differs"))
}

impl Case {
    pub(crate) fn run(&self) -> Result<()> {
        if self.vertex.ends_with("_char") { self.simulate::<u8>() } else { self.simulate::<f16>() }
            .context("on the simulator")?;
        if self.config.is_some() {
            self.pack_on_host().context("through kv-pack")?;
        }
        Ok(())
    }

    fn simulate<T: Raw>(&self) -> Result<()> {
        let mut graph = Graph::new(Target::mk2().tiles(1))?;
        let mut ints = Bound::<i32> { stream: graph.stream("ints"), buffers: BTreeMap::new() };
        let mut halves = Bound::<f16> { stream: graph.stream("halves"), buffers: BTreeMap::new() };
        let mut data = Bound::<T> { stream: graph.stream("data"), buffers: BTreeMap::new() };
        let sets: Vec<ComputeSet> = self.calls.iter().map(|_| graph.compute_set("call")).collect();
        for (call, &set) in self.calls.iter().zip(&sets) {
            macro_rules! field {
                ($bound:ident, $name:literal) => {
                    $bound.tensor(&mut graph, self, $name)?
                };
            }
            macro_rules! add {
                ($vertex:expr) => {{
                    let vertex = $vertex?;
                    graph.add_vertex(set, 0, vertex)?;
                }};
            }
            macro_rules! pack {
                () => {{
                    let PackFields { source_height, column_offset, rows, first_row, shape, padded } = self.pack_fields(call)?;
                    PackCall::new(field!(halves, "source"), source_height, field!(halves, "output"), shape, padded).rows(rows, first_row).column_offset(column_offset)
                }};
            }
            match &*self.vertex {
                "AttentionPackQueryF16" => add!(PackQuery::new(pack!())),
                "AttentionPackKeyF16" => add!(PackKey::new(pack!())),
                "AttentionPackValueF16" => add!(PackValue::new(pack!())),
                "GetStepBps" => add!(SelectSlot::new(
                    scalars(call, ["maxBps"])?[0],
                    field!(ints, "step"),
                    field!(ints, "stepTrue"),
                    field!(ints, "bpsIdx")
                )),
                "GetkvCachesInit_half" | "GetkvCachesInit_char" => add!(ClearCache::new(
                    scalars(call, ["size"])?[0],
                    field!(ints, "step"),
                    field!(data, "dataSlice")
                )),
                "GetBpsKvCache_half" | "GetBpsKvCache_char" => {
                    let [size, own] = scalars(call, ["size", "idx"])?;
                    add!(CommitCache::new(
                        size,
                        Turn::new(field!(ints, "bpsIdx"), own),
                        field!(data, "kvCacheClone"),
                        field!(data, "kvCache"),
                        field!(data, "output")
                    ));
                }
                "GetBpsKvCacheLastDim_half" => {
                    let [size, own] = scalars(call, ["size", "idx"])?;
                    add!(ShiftRow::new(
                        size,
                        Turn::new(field!(ints, "bpsIdx"), own),
                        field!(halves, "kvCache"),
                        field!(halves, "output")
                    ));
                }
                other => bail!("unknown vertex {other}"),
            }
        }
        for name in self
            .inputs
            .keys()
            .chain(self.before.keys())
            .chain(self.after.keys())
            .map(String::as_str)
        {
            ensure!(
                ints.buffers.contains_key(name)
                    || halves.buffers.contains_key(name)
                    || data.buffers.contains_key(name),
                "unknown buffer {name}"
            );
        }

        let simulator = &mut Simulator::new(graph)?;
        ints.load(simulator).and(halves.load(simulator)).and(data.load(simulator))?;
        simulator.run(&Program::sequence(sets.into_iter().map(Program::execute)))?;
        ints.check(simulator, self)
            .and(halves.check(simulator, self))
            .and(data.check(simulator, self))
    }

    fn pack_fields(&self, call: &Call) -> Result<PackFields> {
        let config = self.config.context("a pack vertex needs a config")?;
        let fields = scalars(
            call,
            ["sourceRows", "sourceOffset", "rowOffsets", "copyRows", "destinationRows"],
        )?;
        let [source_height, column_offset, starts, count, height] =
            fields.map(|field| field.cast_unsigned() as usize);
        let shape = [height, config.head_dim];
        let padded = [config.key_block_columns, config.padded_head_dim];
        Ok(PackFields {
            source_height,
            column_offset,
            rows: starts % 1024..starts % 1024 + count,
            first_row: starts / 1024,
            shape,
            padded,
        })
    }

    fn pack_on_host(&self) -> Result<()> {
        let halves = |buffer: Option<&Vec<i64>>| {
            Vec::from_iter(buffer.into_iter().flatten().copied().map(f16::from_raw))
        };
        let source = halves(self.inputs.get("source"));
        let mut output = halves(self.before.get("output"));
        for call in &self.calls {
            let PackFields { source_height, column_offset, rows, first_row, shape, padded } =
                self.pack_fields(call)?;
            let layout = match &*self.vertex {
                "AttentionPackQueryF16" => Layout::queries(shape, padded[1])?,
                "AttentionPackKeyF16" => Layout::keys(shape, padded)?,
                _ => Layout::values(shape, padded)?,
            };
            let block = output.get_mut(..layout.packed_len()).context("the output is too short")?;
            layout.fill(
                Shard::new(&source, source_height).rows(rows).column_offset(column_offset),
                first_row,
                block,
            )?;
            layout.zero_padding(block)?;
        }
        compare(&output, self.after.get("output"))
    }
}
