"""Races Tilewise against its peers. Run it as `cargo xtask peers`."""

import argparse
import os
import sys
from dataclasses import replace
from pathlib import Path

from harness import install
from harness.workloads import BLOCK_SIZES, SUITES, Workload, block_products, custom_attention


def parse_arguments() -> tuple[argparse.Namespace, list[Workload]]:
    parser = argparse.ArgumentParser(prog="cargo xtask peers", description=__doc__)
    parser.add_argument("suite", nargs="?", choices=list(SUITES), help="default: all of them")
    parser.add_argument("--json", action="store_true", help="print one JSON line a workload")
    parser.add_argument("--shape", metavar="B,HQ,HKV,QUERIES,KEYS,DIM", help="a causal shape of your own")
    parser.add_argument("--format", type=str.upper, choices=list(BLOCK_SIZES), help="for the suite blocks")
    parser.add_argument("--only", metavar="TEXT", default="", help="run the workloads whose name has TEXT")
    parser.add_argument("--avx2", action="store_true", help="race PyTorch alone, with both held to AVX2")
    parser.add_argument(
        "--python", choices=["sdpa", "cache"], help="race our Python package's attention against PyTorch's"
    )
    parser.add_argument(
        "--optimize", action="store_true", help="race tilewise.optimize against stock transformers, and stop"
    )
    parser.add_argument("--report", action="store_true", help="write the saved results to docs/, and stop")
    parser.add_argument(
        "--divergence",
        nargs="?",
        const="weights",
        choices=["weights", "cache"],
        help="compare accuracy with llama.cpp, and stop",
    )
    parser.add_argument(
        "--tokens", type=int, default=16384, help="the text for --divergence (default: 16384)"
    )
    arguments = parser.parse_args()
    if arguments.format and arguments.suite != "blocks":
        parser.error("--format goes with the suite blocks")
    suites = [arguments.suite] if arguments.suite else list(SUITES)
    if arguments.python or (arguments.avx2 and not arguments.suite):
        allowed = ["decode"] if arguments.python == "cache" else ["prefill", "decode"]
        if not (suites := [suite for suite in suites if suite in allowed]):
            parser.error(f"--python {arguments.python} goes with the suite {' or '.join(allowed)}")
    if arguments.shape:
        try:
            return arguments, [custom_attention(arguments.suite, arguments.shape)]
        except ValueError as error:
            parser.error(str(error))
    listed = [workload for suite in suites for workload in SUITES[suite]]
    listed = block_products(arguments.format) if arguments.format else listed
    chosen = [workload for workload in listed if arguments.only in workload.name]
    if not chosen and not (arguments.optimize or arguments.divergence):
        parser.error(f"no workload has {arguments.only!r} in its name")
    return arguments, chosen


def main() -> None:
    arguments, workloads = parse_arguments()
    if Path(sys.prefix) != install.VENV:
        install.python_peers()
        os.execv(install.PYTHON, [str(install.PYTHON), __file__, *sys.argv[1:]])

    os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
    # These need the packages that were just installed.
    from harness import referee, report, results

    if arguments.divergence:
        from harness import divergence

        divergence.measure(
            of_cache=arguments.divergence == "cache", tokens=arguments.tokens, only=arguments.only
        )
        return
    if arguments.optimize:
        install.python_package()
        from harness import optimized_models

        optimized_models.measure(arguments.only)
        return
    if arguments.report:
        report.write_docs()
        return
    if arguments.python:
        install.python_package()
        workloads = [replace(workload, op=arguments.python) for workload in workloads]
    for result in referee.race(workloads, arguments.avx2, bool(arguments.python)):
        print(result.json() if arguments.json else report.text_line(result), flush=True)
        if not (arguments.shape or arguments.python):
            results.save(result)


if __name__ == "__main__":
    main()
