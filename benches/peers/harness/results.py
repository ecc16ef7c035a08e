"""The current results: one file for each kind of CPU, with a line for each workload."""

import json
import platform
import re
import subprocess
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

from .install import HERE, ROOT
from .workloads import SUITES

FOLDER = HERE / "results"
# A virtual machine may give only the brand, so a CPU goes by its maker, family and model.
NAMES = {
    "AuthenticAMD-25-1": "Zen 3",
    "AuthenticAMD-25-17": "Zen 4",
    "AuthenticAMD-26-2": "Zen 5",
    "GenuineIntel-6-85": "Skylake-SP",
    "amx_tile": "Xeon with AMX",
}


@dataclass
class Result:
    workload: str
    ours_s: float
    peers_s: dict[str, float]
    ratio: float
    share_of_limit: float | None
    ours_int8_s: float | None
    suite: str
    # The variant of each peer, and ours.
    variants: dict[str, str]
    tier: str
    held_to_avx2: bool
    peak_flops: float | None
    bandwidth: float | None
    commit: str
    paged_ratio: float | None = None

    def key(self) -> tuple[bool, str, str]:
        return self.held_to_avx2, self.suite, self.workload

    def json(self) -> str:
        rounded = json.loads(json.dumps(asdict(self)), parse_float=lambda text: float(f"{float(text):.4g}"))
        return json.dumps(rounded)


@cache
def commit() -> str:
    """With a plus sign if the crates have changed since."""

    def git(*arguments: str) -> str:
        return subprocess.run(
            ["git", *arguments], cwd=ROOT, capture_output=True, text=True, check=False
        ).stdout.strip()

    return (git("rev-parse", "--short", "HEAD") or "unknown") + "+" * bool(git("status", "-s", "crates"))


def has_amx() -> bool:
    return "amx_tile" in Path("/proc/cpuinfo").read_text()


def this_cpu() -> str:
    # AMX matters more to the peers than the model does, which some virtual machines misreport.
    if has_amx():
        return NAMES["amx_tile"]
    info = Path("/proc/cpuinfo").read_text()
    keys = ["vendor_id", "cpu family", "model", "CPU implementer", "CPU part"]
    found = [re.search(rf"^{key}\s*: (\w+)", info, re.MULTILINE) for key in keys]
    identity = "-".join(match[1] for match in found if match) or platform.machine()
    return NAMES.get(identity, identity)


def stem(cpu: str) -> str:
    return cpu.lower().replace(" ", "-")


def read(path: Path) -> list[Result]:
    return [Result(**json.loads(line)) for line in path.read_text().splitlines()] if path.exists() else []


def save(result: Result) -> None:
    """Replaces this CPU's earlier result for the workload."""
    path = FOLDER / f"{stem(this_cpu())}.jsonl"
    latest = {other.key(): other for other in [*read(path), result]}
    FOLDER.mkdir(exist_ok=True)
    part = path.with_suffix(".part")
    part.write_text("".join(f"{latest[key].json()}\n" for key in sorted(latest)))
    part.replace(path)


def by_cpu() -> dict[str, list[Result]]:
    """Each CPU's results for the suites' own workloads, in their order."""
    names = {stem(name): name for name in NAMES.values()}
    order = [(held, w.suite, w.name) for held in (False, True) for suite in SUITES.values() for w in suite]
    everything = {}
    for path in sorted(FOLDER.glob("*.jsonl")):
        saved = {result.key(): result for result in read(path)}
        everything[names.get(path.stem, path.stem)] = [saved[key] for key in order if key in saved]
    return everything
