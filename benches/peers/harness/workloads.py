"""What is raced, and against whom."""

from dataclasses import dataclass, replace
from math import ceil, prod

# Memory-bound workloads rotate through this much, so that no cache holds their inputs.
ROTATION_BYTES = 256 << 20
# Inputs of up to this size stay in L2.
CACHED_BYTES = 1 << 20
SIZES = {"f32": 4, "f16": 2, "bf16": 2, "i8": 1}

# The bytes of 256 weights in each block format.
BLOCK_SIZES = {
    "Q8_0": 272,
    "Q4_0": 144,
    "Q4_1": 160,
    "Q5_0": 176,
    "Q5_1": 192,
    "IQ4_NL": 144,
    "MXFP4": 136,
    "Q2_K": 84,
    "Q3_K": 110,
    "Q4_K": 144,
    "Q5_K": 176,
    "Q6_K": 210,
    "IQ4_XS": 136,
}
# The suites that run GGUF files, those that run any whole model, and those whose peak is that of integer dot products.
GGUF_SUITES = ("gguf", "plugin")
MODEL_SUITES = ("model", *GGUF_SUITES)
INTEGER_SUITES = ("blocks", *GGUF_SUITES)


@dataclass(frozen=True)
class Workload:
    suite: str
    name: str
    shape: tuple[int, ...]
    op: str = ""
    dtype: str = "f32"
    axis: int = 0
    causal: bool = False
    # Keys that a query sees, its own included; 0 for no limit.
    window: int = 0
    soft_cap: float = 0.0
    prepacked: bool = False
    # The tokens at the start of a prompt that are in the cache before it is timed.
    depth: int = 0
    threads: int = 2
    flops: int = 0
    # Set for memory-bound workloads alone.
    bytes: int = 0
    copies: int = 1
    # Where the inputs and answers lie.
    folder: str = ""

    def emptied(self) -> "Workload":
        """The same call with next to nothing to do. A head keeps its size, as not all are allowed."""
        shape = (
            (1, 1, 1, 1, 1, self.shape[5]) if self.suite in ("prefill", "decode") else (1,) * len(self.shape)
        )
        return replace(self, shape=shape, copies=1)

    def streaming(self, size: int) -> "Workload":
        return self if size <= CACHED_BYTES else replace(self, bytes=size, copies=ceil(ROTATION_BYTES / size))


def attention(
    suite: str,
    name: str,
    shape: tuple[int, ...],
    causal: bool = False,
    window: int = 0,
    soft_cap: float = 0.0,
) -> Workload:
    batch, heads, kv_heads, queries, keys, dim = shape
    seen = (
        sum(min(keys - queries + i + 1, window or keys) for i in range(queries)) if causal else queries * keys
    )
    workload = Workload(
        suite,
        name,
        shape,
        causal=causal and queries > 1,
        window=window,
        soft_cap=soft_cap,
        flops=4 * batch * heads * seen * dim,
    )
    return workload.streaming(2 * batch * kv_heads * keys * dim * 2) if suite == "decode" else workload


def custom_attention(suite: str | None, text: str) -> Workload:
    if suite not in ("prefill", "decode"):
        raise ValueError("--shape goes with the suite prefill or decode")
    shape = tuple(int(part) for part in text.split(",") if part.strip().isdigit())
    if len(shape) != 6 or text.count(",") != 5 or 0 in shape:
        raise ValueError(f"--shape is {text}, but six positive numbers are expected")
    if shape[1] % shape[2] or shape[3] > shape[4]:
        raise ValueError(f"--shape is {text}, but HKV must divide HQ, and QUERIES must not exceed KEYS")
    return attention(suite, text, shape, causal=True)


def gemm(m: int, n: int, k: int, prepacked: bool, dtype: str = "f32") -> Workload:
    name = f"{m}x{n}x{k}" + ("" if dtype == "f32" else f"-{dtype}")
    workload = Workload("gemm", name, (m, n, k), dtype=dtype, prepacked=prepacked, flops=2 * m * n * k)
    return workload.streaming(n * k * SIZES[dtype]) if prepacked and m <= 128 else workload


def block_products(format_name: str) -> list[Workload]:
    side = 4096
    size = side * side // 256 * BLOCK_SIZES[format_name]
    workloads = [
        Workload("blocks", f"{m}x{side}x{side}-{format_name}", (m, side, side), dtype=format_name)
        for m in (1, 8, 512)
    ]
    counted = [replace(workload, flops=2 * prod(workload.shape)) for workload in workloads]
    return [workload.streaming(size) if workload.shape[0] <= 128 else workload for workload in counted]


def expert_products() -> list[Workload]:
    """A layer of Qwen3-30B-A3B's experts, with half as many. The shape ends with the choices and the experts."""
    n, k, choices, experts = 768, 2048, 8, 64
    size = n * k // 256 * BLOCK_SIZES["Q4_K"]
    # Each copy of the weights serves as many routings as it takes one token to visit every expert.
    copies = ceil(ROTATION_BYTES / (experts * size)) * experts // choices
    return [
        Workload(
            "blocks",
            f"{m}x{n}x{k}-Q4_K-{choices}-of-{experts}",
            (m, n, k, choices, experts),
            "experts",
            "Q4_K",
            flops=2 * m * choices * n * k,
            bytes=min(m * choices, experts) * size,
            copies=copies,
        )
        for m in (1, 512)
    ]


def reduction(op: str, dtype: str, axis: int, rows: int, columns: int) -> Workload:
    size = rows * columns * SIZES[dtype]
    name = f"{op}-{dtype}-{rows}x{columns}-axis{axis}"
    threads = 1 if size <= CACHED_BYTES else 2
    return Workload("reduce", name, (rows, columns), op, dtype, axis, threads=threads).streaming(size)


def recurrences(op: str, *heads_and_sizes: int) -> list[Workload]:
    """The shape is the sequences, their tokens, the key heads, the heads, and the sizes of a key and of a value."""
    workloads = []
    for name, sequences, tokens in [("prompt-512", 1, 512), ("one-token", 1, 1), ("batch-of-16", 16, 1)]:
        elements, shape = sequences * prod(heads_and_sizes[1:]), (sequences, tokens, *heads_and_sizes)
        flops = (7 if op == "delta" else 5) * elements * tokens
        workload = Workload("recurrent", f"{op}-{name}", shape, op, flops=flops)
        # A state is written as well as read.
        workloads.append(
            workload if tokens > 1 else replace(workload.streaming(4 * elements), bytes=8 * elements)
        )
    return workloads


LAYERS = [(128, 4096, 4096), (16, 4096, 4096), (1, 14336, 4096)]
FUNCTIONS = ["exp", "log", "sin", "tanh", "gelu", "gelu_tanh", "swish", "softmax", "layer_norm", "rms_norm"]
# SmolLM2-135M's weights in its layers, and in its output head.
LAYER_WEIGHTS, HEAD_WEIGHTS = 106_168_320, 28_311_552


def generation(name: str, prompt: int, new: int, dtype: str) -> Workload:
    name += "-int8" if dtype == "i8" else ""
    if new == 0:
        return Workload(
            "model",
            name,
            (prompt, new),
            "prefill",
            dtype,
            flops=2 * prompt * LAYER_WEIGHTS + 30 * 576 * 2 * prompt * prompt,
        )
    per_token = (LAYER_WEIGHTS + HEAD_WEIGHTS) * SIZES[dtype] + 30 * 2 * 192 * 2 * prompt
    return Workload("model", name, (prompt, new), "decode", dtype, bytes=new * per_token)


# The bytes of SmolLM2-1.7B's weights in each mixture of formats.
MIXTURES = {"Q4_K_M": 1_054_000_000, "Q4_0": 989_000_000, "Q8_0": 1_819_000_000}


def gguf_generation(suite: str, mixture: str, depth: int = 0) -> list[Workload]:
    """SmolLM2-1.7B has 24 layers of 2^26 weights, and keys and values that are 2,048 wide."""
    prompt, new, before_decoding = 512, 32, depth or 512
    name = mixture + (f"-at-{depth}" if depth else "")
    flops = 24 * (2 * prompt * 2**26 + 2048 * 2 * prompt * (prompt + 2 * depth))
    per_token = MIXTURES[mixture] + 24 * 2 * 2048 * 2 * before_decoding
    return [
        Workload(suite, f"prompt-{name}", (depth + prompt, 0), "prefill", mixture, depth=depth, flops=flops),
        Workload(suite, f"decode-{name}", (before_decoding, new), "decode", mixture, bytes=new * per_token),
    ]


SUITES: dict[str, list[Workload]] = {
    "prefill": [
        attention("prefill", "llama8b-prefill", (1, 32, 8, 2048, 2048, 128), causal=True),
        attention("prefill", "smol-prefill", (1, 9, 3, 1024, 1024, 64), causal=True),
        attention("prefill", "siglip", (1, 16, 16, 729, 729, 72)),
        attention("prefill", "bert", (8, 12, 12, 128, 128, 64)),
        attention("prefill", "gemma2-window", (1, 8, 4, 4096, 4096, 256), True, 1024, 50.0),
        attention("prefill", "chunked", (1, 32, 8, 256, 4096, 128), causal=True),
    ],
    "decode": [
        attention("decode", "llama8b-decode", (1, 32, 8, 1, 8192, 128)),
        attention("decode", "smol-decode", (1, 9, 3, 1, 512, 64)),
        attention("decode", "mqa-decode", (1, 4, 1, 1, 32768, 256)),
        attention("decode", "batch-decode", (16, 32, 8, 1, 1024, 128)),
        attention("decode", "speculative", (1, 32, 8, 8, 8192, 128), causal=True),
    ],
    "gemm": [gemm(side, side, side, False) for side in (1024, 2048, 64)]
    + [gemm(*shape, True) for shape in [(512, 1536, 576), *LAYERS]]
    + [gemm(*shape, True, "bf16") for shape in LAYERS],
    "maths": [Workload("maths", name, (32, 1024), name, threads=1) for name in FUNCTIONS],
    "reduce": [
        reduction(op, dtype, axis, *shape)
        for shape in [(256, 512), (8192, 8192)]
        for dtype in SIZES
        for op in ("sum", "max")
        for axis in (0, 1)
    ]
    + [Workload("reduce", "argmax", (1, 49152), "argmax", axis=1)],
    "model": [
        generation(name, prompt, new, dtype)
        for dtype in ("bf16", "i8")
        for name, prompt, new in [
            ("prompt-512", 512, 0),
            ("decode-at-0", 1, 64),
            ("decode-at-4096", 4096, 64),
        ]
    ]
    + [Workload("model", "embed-32-texts", (32,), "embed")],
    "blocks": [workload for name in ("Q4_0", "Q4_K", "Q6_K", "Q8_0") for workload in block_products(name)]
    + expert_products(),
    "gguf": [workload for mixture in MIXTURES for workload in gguf_generation("gguf", mixture)],
    "plugin": [workload for mixture in MIXTURES for workload in gguf_generation("plugin", mixture)]
    + gguf_generation("plugin", "Q4_K_M", 4096),
    "recurrent": recurrences("delta", 16, 32, 128, 128)
    + recurrences("mamba", 1, 48, 128, 64)
    + [Workload("recurrent", "conv-prompt-512", (512, 8192, 4), "conv", flops=2 * 512 * 8192 * 4)],
}

ATTENTION_PEERS = ["torch", "onnxruntime", "ggml", "candle"]
PEERS = {
    "prefill": ATTENTION_PEERS,
    "decode": ATTENTION_PEERS,
    "gemm": ["torch", "faer", "gemm", "rten-gemm"],
    "maths": ["torch", "numpy", "rten-vecmath"],
    "reduce": ["torch", "numpy"],
    "model": ["llama.cpp", "ctranslate2", "transformers"],
    "blocks": ["ggml", "candle"],
    "gguf": ["llama.cpp"],
    "plugin": ["llama.cpp"],
    "recurrent": ["ggml", "transformers"],
}
