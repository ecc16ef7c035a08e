//! Each check, with a vertex that commits the fault; and the machine's own rules.

use proptest::prelude::*;
use tilewise_ipu_sim::vertices::*;
use tilewise_ipu_sim::*;
use tilewise_testkit::{assert_successes, config, tally, wild_size};

type Body = dyn Fn(&mut Worker<'_>, Tensor<f16>, Tensor<f16>) -> Result<()> + Send + Sync;

#[derive(Clone)]
struct Probe {
    input: Tensor<f16>,
    output: Tensor<f16>,
    workers: Workers,
    body: std::sync::Arc<Body>,
}

impl Vertex for Probe {
    fn name(&self) -> &str {
        "Probe"
    }

    fn fields(&self) -> Vec<Field> {
        vec![Field::input("input", self.input), Field::output("output", self.output)]
    }

    fn workers(&self) -> Workers {
        self.workers
    }

    fn compute(&self, worker: &mut Worker<'_>) -> Result<()> {
        (self.body)(worker, self.input, self.output)
    }
}

/// Runs `copies` probes on tile 2, with an input of `len` whose last element was never written, and
/// reads the first element of the output.
fn probe(
    len: usize,
    workers: Workers,
    copies: usize,
    body: impl Fn(&mut Worker<'_>, Tensor<f16>, Tensor<f16>) -> Result<()> + Send + Sync + 'static,
) -> Result<Profile> {
    let mut graph = Graph::new(Target::mk2().tiles(4))?;
    let input = graph.variable("x", len, Mapping::Tile(2))?;
    let output = graph.variable("y", len, Mapping::Tile(2))?;
    let set = graph.compute_set("probe");
    let stream = graph.stream("host");
    let probe = Probe { input, output, workers, body: std::sync::Arc::new(body) };
    (0..copies).try_for_each(|_| graph.add_vertex(set, 2, probe.clone()))?;
    let mut simulator = Simulator::new(graph)?;
    simulator.push(stream, &vec![f16::ONE; len - 1])?;
    simulator.run(&Program::sequence([
        Program::copy("in", [Transfer::from_host(stream, input.slice(0..len - 1)?)]),
        Program::execute(set),
        Program::copy("out", [Transfer::to_host(output.slice(0..1)?, stream)]),
    ]))
}

#[test]
fn each_fault_says_where_it_is() {
    let one = Workers::One;
    let all = Workers::All;
    let faults = [
        probe(8, all, 1, |w, x, _| w.load(x, 2 * w.index()).map(drop)),
        probe(8, one, 1, |w, x, _| w.load_wide::<_, 4>(x, 2).map(drop)),
        probe(8, one, 1, |w, x, _| w.get(x, 7).map(drop)),
        probe(8, one, 1, |w, _, y| w.get(y, 0).map(drop)),
        probe(8, one, 1, |w, x, y| w.load(x, 7).and_then(|value| w.store(y, 0, value))),
        probe(8, all, 1, |w, _, y| w.store(y, w.index(), f16::ONE)),
        probe(8, all, 1, |w, _, y| {
            if w.index() < 3 { w.load(y, 1).map(drop) } else { w.store(y, 0, f16::ONE) }
        }),
        probe(8, one, 2, |w, _, y| w.store(y, 0, f16::ONE)),
        probe(8, one, 1, |w, x, _| w.store(x, 3, f16::ONE)),
        probe(256, one, 1, |w, x, y| w.amp(x, x, y, false)),
        probe(200_000, one, 1, |_, _, _| Ok(())),
    ];
    insta::assert_snapshot!(
        faults
            .map(|result| result
                .map_or_else(|fault| format!("{:?}: {fault}", fault.kind()), |_| "passed".into()))
            .join("\n")
    );
}

#[test]
fn an_undefined_half_may_be_carried_along() -> Result<()> {
    probe(8, Workers::One, 1, |w, x, y| {
        w.load_wide::<_, 2>(x, 6).and_then(|word| w.store_wide(y, 0, word))
    })
    .map(drop)
}

#[test]
fn one_amp_panel_costs_what_hardware_does() -> Result<()> {
    let measured = [
        (16, 402),
        (32, 461),
        (48, 524),
        (64, 584),
        (96, 716),
        (128, 845),
        (256, 1352),
        (512, 2381),
        (1024, 4424),
        (2048, 8525),
    ];
    for (rows, cycles) in measured {
        let profile = probe(rows * 16 + 4, Workers::All, 1, move |w, x, y| {
            w.amp(x.slice(0..256)?, x.slice(0..rows * 16)?, y.slice(0..rows * 16)?, false)
        })?;
        assert!(
            profile.steps()[1].cycles.compute.abs_diff(cycles) * 100 <= 3 * cycles,
            "{rows} rows: {profile}"
        );
    }
    Ok(())
}

#[test]
fn copies_read_before_they_write_and_repeat() -> Result<()> {
    let mut graph = Graph::new(Target::mk2().tiles(3))?;
    let ring = graph.variable::<i32>("ring", 5, Mapping::Rows(1))?;
    let host = graph.stream("host");
    let mut simulator = Simulator::new(graph)?;
    let rotate = Program::copy(
        "a \"turn\"",
        [
            Transfer::between(ring.slice(0..4)?, ring.slice(1..5)?),
            Transfer::between(ring.slice(4..5)?, ring.slice(0..1)?),
        ],
    );
    let load = Program::copy("in", [Transfer::from_host(host, ring)]);
    assert_eq!(simulator.run(&load).unwrap_err().kind(), FaultKind::Refused);
    simulator.push(host, &[1, 2, 3, 4, 5])?;
    let profile = simulator.run(&Program::sequence([
        load,
        Program::repeat(2, rotate),
        Program::copy("out", [Transfer::to_host(ring, host)]),
    ]))?;
    assert_eq!(simulator.pull(host)?, [4, 5, 1, 2, 3]);
    assert_eq!(
        serde_json::from_str::<serde_json::Value>(&profile.trace()).unwrap()["traceEvents"][5]["name"],
        "a \"turn\""
    );

    let clash = Program::copy(
        "clash",
        [Transfer::multicast(ring.slice(0..2)?, [ring.slice(2..4)?, ring.slice(3..5)?])],
    );
    assert_eq!(simulator.run(&clash).unwrap_err().kind(), FaultKind::Race);
    Ok(())
}

#[test]
fn parameters_that_corrupt_data_are_refused() -> Result<()> {
    let mut graph = Graph::new(Target::mk2().tiles(1))?;
    let buffer = graph.variable::<f16>("buffer", 100_000, Mapping::Tile(0))?;
    let int = graph.variable::<i32>("int", 3, Mapping::Tile(0))?;
    let call = |dim, padded| PackCall::new(buffer, 1100, buffer, [10, dim], padded).rows(0..10, 0);
    assert!(PackValue::new(call(70, [16, 80]).column_offset(3).rows(1023..1027, 5)).is_ok());
    let set = graph.compute_set("select");
    let stream = graph.stream("step");
    graph.add_vertex(
        set,
        0,
        SelectSlot::new(2, int.slice(0..1)?, int.slice(1..2)?, int.slice(2..3)?)?,
    )?;
    let mut simulator = Simulator::new(graph)?;
    simulator.push(stream, &[-1, 0, 0])?;
    let faults = [
        PackQuery::new(call(70, [16, 80])).unwrap_err(),
        PackKey::new(call(72, [16, 80]).column_offset(2)).unwrap_err(),
        PackValue::new(call(72, [16, 80]).rows(1024..1025, 0)).unwrap_err(),
        PackValue::new(call(72, [16, 80]).rows(1000..1101, 0)).unwrap_err(),
        PackKey::new(call(72, [16, 80]).rows(0..4, 7)).unwrap_err(),
        PackQuery::new(call(72, [16, 72])).unwrap_err(),
        PackValue::new(call(72, [24, 80])).unwrap_err(),
        SelectSlot::new(0, int, int, int).unwrap_err(),
        ClearCache::new(-1, int, buffer).unwrap_err(),
        ShiftRow::new(3, Turn::new(int, 0), buffer, buffer).unwrap_err(),
        simulator
            .run(&Program::sequence([
                Program::copy("in", [Transfer::from_host(stream, int)]),
                Program::execute(set),
            ]))
            .unwrap_err(),
    ];
    insta::assert_snapshot!(faults.map(|fault| fault.to_string()).join("\n"));
    Ok(())
}

proptest! {
    #![proptest_config(config(400))]

    fn wild_case(sizes in proptest::collection::vec(wild_size(), 8)) {
        let [a, b, c, d, e, f, g, h] = sizes[..] else { unreachable!() };
        let mut graph = Graph::new(Target::mk2().tiles(3))?;
        let mut other = Graph::new(Target::mk2().tiles(3))?;
        let buffer = graph.variable::<f16>("buffer", 4096, Mapping::Tile(0))?;
        prop_assert!(other.pieces(buffer).is_err());
        prop_assert_eq!(buffer.slice(a..b).is_ok(), a <= b && b <= 4096);
        let spread = other.variable::<f32>("spread", a, Mapping::Rows(b));
        prop_assert!(!tally(spread.is_ok()) || Simulator::new(other).is_ok() == (a < 1000));
        prop_assert_eq!(probe(8, Workers::One, 1, move |w, x, y| w.load(x, a).and_then(|value| w.store(y, b, value))).is_ok(), a < 7 && b == 0);

        if let Ok(vertex) = PackValue::new(PackCall::new(buffer.slice(0..2048)?, a, buffer.slice(2048..4096)?, [b, c], [16, 16]).rows(d..e, f).column_offset(g)) {
            let set = graph.compute_set("pack");
            graph.add_vertex(set, 0, vertex)?;
            Simulator::new(graph)?.run(&Program::execute(set))?;
        }
        let small = Target::mk2().tiles(4).tile_bytes(4096);
        prop_assert!(!tally(Attention::new(AttentionShape::new(a, b, c).batch(h), Target::mk2().tiles(4).tile_bytes(1 << 15)).is_ok()) || [a, b, c, h].iter().all(|size| (1..100).contains(size)));
        prop_assert!(!tally(CachePipeline::<u8>::new(ShiftShape::new(a, b, c).slots(h), small).is_ok()) || [a, b, c, h].iter().all(|size| (1..100).contains(size)));
    }
}

#[test]
fn wild_arguments_give_faults() {
    assert_successes(3, wild_case);
}

#[test]
fn two_transfers_may_not_share_a_word() -> Result<()> {
    let mut graph = Graph::new(Target::mk2().tiles(2))?;
    let from = graph.variable::<f16>("from", 1, Mapping::Tile(0))?;
    let to = graph.variable::<f16>("to", 4, Mapping::Tile(1))?;
    let mut simulator = Simulator::new(graph)?;
    let mut write = |places: [usize; 2]| {
        let transfers = places.map(|at| Transfer::between(from, to.slice(at..at + 1).unwrap()));
        simulator.run(&Program::copy("halves", transfers)).map(drop).map_err(|fault| fault.kind())
    };
    assert_eq!([write([0, 1]), write([1, 2])], [Err(FaultKind::Race), Ok(())]);
    Ok(())
}

#[test]
fn a_program_nests_to_any_depth() -> Result<()> {
    let step = Program::copy("step", []);
    let idle = Program::repeat(usize::MAX, Program::sequence([]));
    let mut program = idle;
    for _ in 0..100_000 {
        program = Program::sequence([Program::repeat(1, program), step.clone()]);
    }
    let profile = Simulator::new(Graph::new(Target::mk2().tiles(1))?)?.run(&program.clone())?;
    assert_eq!(profile.steps().len(), 100_000);
    assert!(format!("{program:?}").ends_with("..]"));
    Ok(())
}
