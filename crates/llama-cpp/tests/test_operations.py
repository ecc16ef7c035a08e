"""Our operations against ggml's, on the cases of llama.cpp's test-backend-ops."""

import csv
import re
from math import prod

import pytest
from builds import linked
from running import execute, tallies

FORMATS = [
    "f16",
    "bf16",
    "q4_0",
    "q4_1",
    "q5_0",
    "q5_1",
    "q8_0",
    "q2_K",
    "q3_K",
    "q4_K",
    "q5_K",
    "q6_K",
    "iq4_nl",
    "iq4_xs",
    "mxfp4",
]
# test-backend-ops allows this normalised mean squared error.
TOLERANCE = 5e-4


def supported_cases(operation):
    command = [linked().tool("test-backend-ops"), "support", "-b", "CPU", "-o", operation, "--output", "csv"]
    rows = csv.reader(execute(command).stdout.splitlines())
    return [row[2] for row in rows if row[1] == operation and "yes" in row]


def product_lines(operation, fields):
    """The cases as products.cpp reads them, apart from a few that are so large that they take seconds."""
    for case in supported_cases(operation):
        values = dict(re.findall(r"(\w+)=(\[.*?\]|[^,]*)", case))
        if values["type_a"] in [*FORMATS, "f32", "iq3_xxs"] and {"m", "n", "k", *fields} <= set(values):
            numbers = [
                int(it) for name in ("m", "n", "k", *fields) for it in re.findall(r"\d+", values[name])
            ]
            if 0 < prod(numbers[:5]) < 1 << 27:
                yield " ".join([operation, values["type_a"], values["type_b"], *map(str, numbers)])


def check_products(operation, fields):
    lines = sorted(set(product_lines(operation, fields)))
    done = execute([linked().program("products")], linked().plugin, "\n".join(lines))
    errors = dict(zip(lines, map(float, done.stdout.split()), strict=True))
    assert {line: error for line, error in errors.items() if not error <= TOLERANCE} == {}
    taken, _ = tallies(done.stderr)[operation]
    print(f"{operation}: {len(lines)} cases agree, of which the plug-in computed {taken}")
    return [line.split() for line in lines if line.split()[1] in FORMATS], taken


def test_mul_mat():
    cases, taken = check_products("MUL_MAT", ["bs", "nr", "per", "k_v"])
    # One matrix, which is neither permuted nor viewed.
    plain = [case for case in cases if case[6:8] + case[10:] == list("1101230") and "f" in case[2]]
    assert taken >= len(plain) and {case[1] for case in plain} == set(FORMATS)


def test_mul_mat_id():
    cases, taken = check_products("MUL_MAT_ID", ["n_mats", "n_used", "b", "skip"])
    assert taken == len(cases) > 100


def test_flash_attention():
    """ggml's reference takes minutes on the long cases, so of those only some head sizes run."""
    kinds = r"(kv=113,nb=(1|3|32),|kv=512,nb=[13],|^hsk=64,.*kv=512,nb=75,).*type_K=b?f16|^hsk=\d+,nh="
    command = [linked().tool("test-backend-ops"), "-b", "CPU", "-o", "FLASH_ATTN_EXT", "-p", kinds]
    done = execute(command, linked().plugin)
    passed, total = map(int, re.search(r"(\d+)/(\d+) tests passed", done.stdout).groups())
    taken, _ = tallies(done.stderr)["FLASH_ATTN_EXT"]
    print(f"FLASH_ATTN_EXT: {passed} cases agree, of which the plug-in computed {taken}")
    assert passed == total > 1000 and taken > 0.95 * total


@pytest.mark.parametrize("operation", ["GATED_DELTA_NET", "SSM_SCAN", "SSM_CONV"])
def test_recurrence(operation):
    done = execute([linked().tool("test-backend-ops"), "-b", "CPU", "-o", operation], linked().plugin)
    passed, total = map(int, re.search(r"(\d+)/(\d+) tests passed", done.stdout).groups())
    taken, _ = tallies(done.stderr)[operation]
    print(f"{operation}: {passed} cases agree, of which the plug-in computed {taken}")
    # Mamba-1's scans are left to ggml.
    assert passed == total > 5 and taken >= (total / 2 if operation == "SSM_SCAN" else total)
