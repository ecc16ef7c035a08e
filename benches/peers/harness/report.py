"""Prints results, keeps the latest ones, and turns them into the docs' table and chart."""

import json
import platform
import re
import subprocess
from dataclasses import asdict, dataclass
from math import log2
from pathlib import Path
from statistics import geometric_mean, median

from .install import HERE, INSTALLED, LLAMA_CPP_PYTHON, ROOT
from .workloads import ENOUGH_SHARE, INTEGER_SUITES, SUITES, TARGETS

RESULTS = INSTALLED / "results"


@dataclass
class Result:
    workload: str
    ours_s: float
    peers_s: dict[str, float]
    ratio: float
    share_of_limit: float | None
    ours_int8_s: float | None
    suite: str
    variants: dict[str, str]
    tier: str
    held_to_avx2: bool
    peak_flops: float | None
    bandwidth: float | None

    def cells(self) -> list[str]:
        peer = min(self.peers_s, key=lambda name: self.peers_s[name])
        variant = "" if self.variants[peer] == "default" else f", {self.variants[peer]}"
        ours = duration(self.ours_s) + (f" (int8: {duration(self.ours_int8_s)})" if self.ours_int8_s else "")
        share = "" if self.share_of_limit is None else f"{self.share_of_limit:.0%}"
        return [
            self.workload,
            f"{self.ratio:.2f}",
            share,
            ours,
            f"{duration(self.peers_s[peer])} ({peer}{variant})",
        ]

    def meets_floor(self) -> bool:
        return self.ratio >= TARGETS[self.suite][0] or (self.share_of_limit or 0) >= ENOUGH_SHARE


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def json_line(result: Result) -> str:
    return json.dumps(asdict(result))


def text_line(result: Result) -> str:
    return "{:28} {:>6}x {:>4}  ours {}, fastest peer {}".format(*result.cells())


def path_of(suite: str, workload: str, held_to_avx2: bool) -> Path:
    return RESULTS / f"{suite}-{workload}{'-avx2' if held_to_avx2 else ''}.json"


def save(result: Result) -> None:
    RESULTS.mkdir(exist_ok=True)
    path_of(result.suite, result.workload, result.held_to_avx2).write_text(json_line(result))


def load(suite: str, held_to_avx2: bool = False) -> list[Result]:
    paths = [path_of(suite, workload.name, held_to_avx2) for workload in SUITES[suite]]
    return [Result(**json.loads(path.read_text())) for path in paths if path.exists()]


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def mean_ratio(results: list[Result]) -> float:
    return geometric_mean(result.ratio for result in results)


def processor() -> str:
    """A virtual machine may give only the brand, so the family and the model are named too."""
    info = Path("/proc/cpuinfo").read_text()
    names, families, models = (
        re.findall(rf"^{key}\s*: (.*)", info, re.MULTILINE) for key in ("model name", "cpu family", "model")
    )
    if not (names and families and models):
        return platform.machine()
    return f"{len(names)} cores of {names[0]} (family {families[0]}, model {models[0]})"


def setting(results: list[Result]) -> str:
    peak = median(result.peak_flops for result in results if result.peak_flops) / 1e9
    bandwidth = median(result.bandwidth for result in results if result.bandwidth) / 1e9
    packages = re.findall(
        r"^(torch|onnxruntime|ctranslate2|transformers|numpy)==(.*)",
        (HERE / "requirements.txt").read_text(),
        re.MULTILINE,
    )
    crates = re.findall(
        r'^(candle-nn|faer|gemm|rten-gemm|rten-vecmath) = .*?"=([\d.]+)"',
        (HERE / "rivals/Cargo.toml").read_text(),
        re.MULTILINE,
    )
    versions = ", ".join(f"{name} {version}" for name, version in packages + crates)
    rust = subprocess.check_output(["rustc", "--version"], text=True).split()[1]
    return (
        f"Measured by `cargo xtask peers` on {processor()}, tier {results[0].tier}, with Rust {rust}. "
        f"The limits were {peak:.0f} {'GOP/s' if results[0].suite in INTEGER_SUITES else 'GFLOP/s'} and {bandwidth:.1f} GB/s. "
        f"Peers: {versions}, and the llama.cpp and ggml in llama-cpp-python {LLAMA_CPP_PYTHON}."
    )


def write_docs() -> None:
    """The page has a part for block weights and one for the rest. One with no results is left alone."""
    others = [suite for suite in SUITES if suite not in INTEGER_SUITES]
    for marker, names in [("generated", others), ("generated blocks", list(INTEGER_SUITES))]:
        if suites := {suite: results for suite in names if (results := load(suite))}:
            write_part(marker, names, suites)
            if names is others:
                (ROOT / "docs/performance.svg").write_text(chart(suites))


def write_part(marker: str, names: list[str], suites: dict[str, list[Result]]) -> None:
    everything = [result for results in suites.values() for result in results]
    summary = [
        [
            suite,
            f"{mean_ratio(results):.2f}",
            f"{TARGETS[suite][1]}",
            f"{sum(r.meets_floor() for r in results)} of {len(results)}",
        ]
        for suite, results in suites.items()
    ]

    def listed(results: list[Result]) -> str:
        return ", ".join(f"{result.workload} ({result.ratio:.2f})" for result in results) or "none"

    parts = [
        setting(everything),
        table(["Suite", "Geometric mean", "Target", "Workloads at their floor"], summary),
        f"Workloads that we lose: {listed([result for result in everything if round(result.ratio, 2) < 1])}.",
        f"Workloads below their floor: {listed([result for result in everything if not result.meets_floor()])}.",
    ]
    measured = {result.workload for result in everything}
    if missing := [w.name for name in names for w in SUITES[name] if w.name not in measured]:
        parts.append(f"Not measured, and so not in the means: {', '.join(missing)}.")
    held = [result for name in names for result in load(name, held_to_avx2=True)]
    sections = {**suites, "Against PyTorch, both held to AVX2": held}
    for title, results in filter(lambda section: section[1], sections.items()):
        parts += [
            f"### {title}",
            table(
                ["Workload", "Ratio", "Share of limit", "Ours", "Fastest peer"], [r.cells() for r in results]
            ),
        ]
    page = ROOT / "docs/performance.md"
    begin, end = f"<!-- {marker}: begin -->", f"<!-- {marker}: end -->"
    before, after = page.read_text().split(begin)[0], page.read_text().split(end)[1]
    page.write_text(before + "\n\n".join([begin, *parts, end]) + after)


def chart(suites: dict[str, list[Result]]) -> str:
    """A dot for each workload and a bar for each suite's mean, on a logarithmic axis."""
    width, left, top, row = 720, 90, 56, 36
    bottom = top + row * len(suites)
    octaves = int(log2(max(result.ratio for results in suites.values() for result in results))) + 1

    def x(ratio: float) -> float:
        return round(left + (log2(ratio) + 1) / (octaves + 1) * (width - left - 80), 1)

    shapes = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {bottom + 30}" font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="22" font-size="15" font-weight="bold">Speed over the fastest peer</text>',
        '<text x="12" y="41" fill="#555">Each dot is a workload. Bars and figures are geometric means.</text>',
    ]
    for ratio in (2.0**power for power in range(-1, octaves + 1)):
        shapes.append(f'<path d="M{x(ratio)} {top}V{bottom}" stroke="{"#222" if ratio == 1 else "#ddd"}"/>')
        shapes.append(
            f'<text x="{x(ratio)}" y="{bottom + 18}" text-anchor="middle" fill="#555">{ratio:g}×</text>'
        )
    for index, (suite, results) in enumerate(suites.items()):
        y, mean = top + row * index + row // 2, mean_ratio(results)
        shapes.append(f'<text x="12" y="{y + 4}">{suite}</text>')
        shapes.append(f'<path d="M{x(1)} {y}H{x(mean)}" stroke="#a9cbe8" stroke-width="22"/>')
        shapes += [
            f'<circle cx="{x(result.ratio)}" cy="{y}" r="3.5" fill="#14507f" fill-opacity="0.7"/>'
            for result in results
        ]
        shapes.append(
            f'<text x="{width - 12}" y="{y + 4}" text-anchor="end" font-weight="bold">{mean:.2f}×</text>'
        )
    return "\n".join([*shapes, "</svg>\n"])
