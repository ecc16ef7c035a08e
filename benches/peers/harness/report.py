"""Prints results, and turns the saved ones into the docs' tables and charts."""

import re
import subprocess
from math import log2
from statistics import geometric_mean, median

from .install import HERE, LLAMA_CPP_PYTHON, ROOT
from .results import Result, by_cpu, stem
from .workloads import SUITES

PAGES = ROOT / "docs/results"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def cells(result: Result) -> list[str]:
    peer = min(result.peers_s, key=lambda name: result.peers_s[name])
    variant = "" if result.variants[peer] == "default" else f", {result.variants[peer]}"
    rounding = result.variants["ours"]
    ours = duration(result.ours_s) + f" in {rounding}" * (rounding in ("bf16", "i8"))
    asides = [f"int8: {duration(result.ours_int8_s)}"] if result.ours_int8_s else []
    asides += [f"own pages: {result.paged_ratio:.2f}x"] if result.paged_ratio else []
    return [
        result.workload,
        f"{result.ratio:.2f}",
        "" if result.share_of_limit is None else f"{result.share_of_limit:.0%}",
        f"{ours} ({'; '.join(asides)})" if asides else ours,
        f"{duration(result.peers_s[peer])} ({peer}{variant})",
    ]


def text_line(result: Result) -> str:
    return "{:28} {:>6}x {:>4}  ours {}, fastest peer {}".format(*cells(result))


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def mean_ratio(results: list[Result]) -> float:
    return geometric_mean(result.ratio for result in results)


def by_suite(results: list[Result]) -> dict[str, list[Result]]:
    suites = {suite: [r for r in results if r.suite == suite and not r.held_to_avx2] for suite in SUITES}
    return {suite: own for suite, own in suites.items() if own}


def versions() -> str:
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
    peers = ", ".join(f"{name} {version}" for name, version in packages + crates)
    rust = subprocess.check_output(["rustc", "--version"], text=True).split()[1]
    return f"Rust {rust}. Peers: {peers}, and the llama.cpp and ggml in llama-cpp-python {LLAMA_CPP_PYTHON}."


def write_docs() -> None:
    """Rewrites each CPU's page and chart, and the summary of them all."""
    PAGES.mkdir(exist_ok=True)
    rows = []
    for name, results in by_cpu().items():
        suites = by_suite(results)
        (PAGES / f"{stem(name)}.md").write_text(page(name, results))
        (PAGES / f"{stem(name)}.svg").write_text(chart(name, suites))
        means = [
            f"{mean_ratio(suites[s]):.2f}" if len(suites.get(s, [])) == len(SUITES[s]) else "" for s in SUITES
        ]
        rows.append([f"[{name}](results/{stem(name)}.md)", *means])
    overview = ROOT / "docs/performance.md"
    begin, end = "<!-- generated: begin -->", "<!-- generated: end -->"
    before, after = overview.read_text().split(begin)[0], overview.read_text().split(end)[1]
    overview.write_text(before + "\n\n".join([begin, table(["CPU", *SUITES], rows), end]) + after)


def page(cpu: str, results: list[Result]) -> str:
    suites = by_suite(results)
    free = [result for own in suites.values() for result in own]
    summary = [
        [
            suite,
            f"{mean_ratio(own):.2f}",
            f"{min(result.ratio for result in own):.2f}",
            f"{len(own)} of {len(SUITES[suite])}",
            ", ".join(f"`{commit}`" for commit in dict.fromkeys(result.commit for result in own)),
        ]
        for suite, own in suites.items()
    ]

    def listed(some: list[Result]) -> str:
        return ", ".join(f"{result.workload} ({result.ratio:.2f})" for result in some) or "none"

    bandwidths = [result.bandwidth for result in results if result.bandwidth]
    parts = [
        f"# Results on {cpu}",
        f"![Speed over the fastest peer, for each workload]({stem(cpu)}.svg)",
        f"Written by `cargo xtask peers --report`, by the method in [Performance](../performance.md). "
        f"Two threads, tier {results[0].tier}, "
        + (f"{median(bandwidths) / 1e9:.1f} GB/s, " if bandwidths else "")
        + versions(),
        table(["Suite", "Geometric mean", "Least", "Workloads measured", "Commit"], summary),
        f"Workloads that we lose: {listed([result for result in free if round(result.ratio, 2) < 1])}.",
    ]
    held = [result for result in results if result.held_to_avx2]
    for title, own in {**suites, "Against PyTorch, both held to AVX2": held}.items():
        header = ["Workload", "Ratio", "Share of limit", "Ours", "Fastest peer"]
        parts += [f"## {title}", table(header, [cells(result) for result in own])] if own else []
    return "\n\n".join(parts) + "\n"


def chart(cpu: str, suites: dict[str, list[Result]]) -> str:
    """A dot for each workload and a bar for each suite's mean, on a logarithmic axis."""
    width, left, top, row = 720, 90, 56, 36
    bottom = top + row * len(suites)
    octaves = int(log2(max(result.ratio for results in suites.values() for result in results))) + 1

    def x(ratio: float) -> float:
        return round(left + (log2(ratio) + 1) / (octaves + 1) * (width - left - 80), 1)

    shapes = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {bottom + 30}" font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="12" y="22" font-size="15" font-weight="bold">Speed over the fastest peer, on {cpu}</text>',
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
