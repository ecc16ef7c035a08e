"""Checks every contestant's answer, then times them in turn."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from . import install, reference
from .results import Result, commit
from .workloads import INTEGER_SUITES, MODEL_SUITES, PEERS, Workload

# Whole models take seconds a turn, and get fewer rounds.
ROUNDS, MODEL_ROUNDS = 11, 5
# The samples from which a variant is chosen.
SAMPLES = 3
# One that is this many times slower than the fastest cannot change a ratio, and is timed only once.
OUTCLASSED = 2.5
# A neighbour on the machine can only slow a reader down, so a reading is the best of this many readers.
READERS = 3
LIMITS = Workload("limits", "limits", (2_000_000_000, 512 << 20))
AVX2 = {
    "TILEWISE_TIER": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}
OUR_SIDES = {"model": "cli", "gguf": "cli", "plugin": "plugin"}
MODULES = {
    "torch": "pytorch",
    "numpy": "numpy_peer",
    "onnxruntime": "onnx_runtime",
    "ggml": "llama_cpp",
    "llama.cpp": "llama_cpp",
    "ctranslate2": "ct2",
    "transformers": "hugging_face",
    "cli": "tilewise_cli",
    "package": "tilewise_python",
    "plugin": "tilewise_plugin",
}


class Trial(NamedTuple):
    seconds: float
    variant: int
    name: str


class Contestant:
    """A worker process. It is stopped between its turns, so that no idle thread of its spins."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.process: subprocess.Popen[str] | None = None

    def command(self) -> list[str | Path]:
        if self.name in MODULES:
            return [sys.executable, "-m", "harness.worker", MODULES[self.name]]
        return [install.ours()] if self.name == "ours" else [install.rivals(), self.name]

    def ask(self, **request: Any) -> dict[str, Any]:
        if self.process and self.process.poll() is not None:
            if "prepare" not in request:
                raise RuntimeError(f"{self.name} ended between turns, with status {self.process.returncode}")
            self.process = None
        if self.process is None:
            self.process = subprocess.Popen(
                self.command(), cwd=install.HERE, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
        assert self.process.stdin and self.process.stdout
        self.process.send_signal(signal.SIGCONT)
        print(json.dumps(request), file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        reply = json.loads(line) if line else {"error": f"it ended with status {self.process.wait()}"}
        self.process.send_signal(signal.SIGSTOP)
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply

    def time(self, variant: int) -> float:
        return float(self.ask(time=variant)["seconds"])

    def correct_variants(self, workload: Workload, want: np.ndarray) -> dict[str, int]:
        correct = {}
        for index, name in enumerate(self.ask(prepare=asdict(workload))["variants"]):
            got = np.fromfile(Path(workload.folder, f"answer-{index}.f32"), np.float32)
            if reason := reference.disagreement(workload, name, got, want):
                if self.name in ("ours", "cli", "package", "plugin"):
                    sys.exit(f"{workload.name}: our answer as {name} is wrong: {reason}")
                print(f"{workload.name}: {self.name} as {name} is left out: {reason}", file=sys.stderr)
            else:
                correct[name] = index
        if not correct:
            raise RuntimeError("it has no variant with the right answer")
        return correct

    def fastest(self, variants: dict[str, int]) -> Trial:
        """The variants take turns, and the best median wins."""
        samples = {name: [self.time(index)] for name, index in variants.items()}
        best = min(samples.values())[0]
        close = [name for name, [seconds] in samples.items() if seconds < OUTCLASSED * best]
        for name in close * (SAMPLES - 1) if len(close) > 1 else []:
            samples[name].append(self.time(variants[name]))
        return min(Trial(median(samples[name]), variants[name], name) for name in close)

    def close(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()


class Limits:
    """Measures the arithmetic peaks, and the bandwidth by the reader that does best on this CPU."""

    def __init__(self, meter: Contestant, folder: str) -> None:
        self.meter = meter
        names = meter.ask(prepare=asdict(replace(LIMITS, folder=folder)))["variants"]
        self.loops = {name: index for index, name in enumerate(names)}
        readers = [index for name, index in self.loops.items() if name.startswith("read")]
        samples = [[meter.time(reader) for reader in readers] for _ in range(SAMPLES)]
        ranking = sorted(zip(map(min, *samples), readers, strict=True))
        self.readers = [reader for _, reader in ranking[:READERS]]

    def measure(self, workload: Workload, our_variant: str) -> tuple[float, float]:
        """The peak and the bandwidth, or 0 for one that does not bound the workload."""
        flops, size = LIMITS.shape
        in_integers = workload.suite in INTEGER_SUITES or workload.dtype == "i8"
        kind = "integer" if in_integers else "bf16" if our_variant == "bf16" else "f32"
        peak = flops / self.meter.time(self.loops[f"{kind} peak"]) if workload.flops else 0
        return peak, size / min(map(self.meter.time, self.readers)) if workload.bytes else 0


def race(workloads: list[Workload], avx2: bool, from_python: bool) -> Iterator[Result]:
    os.environ.update({"OMP_NUM_THREADS": "2", "RAYON_NUM_THREADS": "2", **(AVX2 if avx2 else {})})
    tier = subprocess.check_output([install.ours(), "tier"], text=True).strip()
    for suite, group in groupby(workloads, lambda workload: workload.suite):
        ours = Contestant("package" if from_python else OUR_SIDES.get(suite, "ours"))
        meter = Contestant("ours")
        peers = [Contestant(name) for name in (["torch"] if avx2 or from_python else PEERS[suite])]
        try:
            with tempfile.TemporaryDirectory(dir=install.INSTALLED) as folder:
                limits = Limits(meter, folder)
                for workload in group:
                    yield run(replace(workload, folder=folder), ours, peers, limits, tier, avx2)
        finally:
            for contestant in [ours, meter, *peers]:
                contestant.close()


def run(
    workload: Workload, ours: Contestant, peers: list[Contestant], limits: Limits, tier: str, avx2: bool
) -> Result:
    want = reference.prepare(workload)
    our_variants = ours.correct_variants(workload, want)
    # An int8 cache is narrower than the peers may have, so it is only reported.
    int8 = our_variants.pop("int8", None)
    # The caller's own pages run a race of their own.
    paged = our_variants.pop("paged", None)
    our = ours.fastest(our_variants) if len(our_variants) > 1 else Trial(0, 0, "default")
    trials: dict[Contestant, Trial] = {}
    for peer in peers:
        try:
            trials[peer] = peer.fastest(peer.correct_variants(workload, want))
        except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
            print(f"{workload.name}: {peer.name} could not run: {error}", file=sys.stderr)
    if not trials:
        sys.exit(f"{workload.name}: no peer could run")

    rivals = [
        peer for peer, trial in trials.items() if trial.seconds < OUTCLASSED * min(trials.values()).seconds
    ]
    our_times, paged_times, peaks, bandwidths, shares = [], [], [], [], []
    times: dict[Contestant, list[float]] = {peer: [] for peer in rivals}
    for _ in range(MODEL_ROUNDS if workload.suite in MODEL_SUITES else ROUNDS):
        # A shared machine can lose half its speed for a second, so the limits flank our turn.
        before = limits.measure(workload, our.name)
        our_times.append(ours.time(our.variant))
        peak, bandwidth = map(max, before, limits.measure(workload, our.name))
        peaks.append(peak)
        bandwidths.append(bandwidth)
        shares.append(max(workload.flops / (peak or 1), workload.bytes / (bandwidth or 1)) / our_times[-1])
        if paged is not None:
            paged_times.append(ours.time(paged))
        for peer in rivals:
            times[peer].append(peer.time(trials[peer].variant))

    def ratio(own_times: list[float]) -> float:
        return median(min(theirs) / own for own, *theirs in zip(own_times, *times.values(), strict=True))

    return Result(
        workload=workload.name,
        ours_s=median(our_times),
        peers_s={peer.name: median(times.get(peer, [trial.seconds])) for peer, trial in trials.items()},
        ratio=ratio(our_times),
        share_of_limit=median(shares) or None,
        ours_int8_s=None if int8 is None else ours.time(int8),
        suite=workload.suite,
        variants={peer.name: trial.name for peer, trial in trials.items()} | {"ours": our.name},
        tier=tier,
        held_to_avx2=avx2,
        peak_flops=median(peaks) or None,
        bandwidth=median(bandwidths) or None,
        commit=commit(),
        paged_ratio=ratio(paged_times) if paged_times else None,
    )
