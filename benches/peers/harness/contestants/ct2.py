"""CTranslate2 on whole models. On a CPU it has no 16-bit floats."""

from functools import partial
from time import perf_counter

import ctranslate2
import numpy as np

from .. import install, models
from ..worker import Variant, Variants
from ..workloads import Workload


def prepare(workload: Workload) -> Variants:
    path = install.INSTALLED / f"ctranslate2-{'encoder' if workload.op == 'embed' else 'generator'}"
    if not (path / "model.bin").exists():
        ctranslate2.converters.TransformersConverter(models.folder(workload)).convert(str(path), force=True)
    if workload.op == "embed":
        return {f"batches of {size}": partial(embed, workload, str(path), size) for size in (2, 4, 8)}
    dtype = "int8_float32" if workload.dtype == "i8" else "float32"
    return {dtype: partial(generate, workload, str(path), dtype)}


def generate(workload: Workload, path: str, dtype: str) -> Variant:
    from tokenizers import Tokenizer

    generator = ctranslate2.Generator(path, compute_type=dtype, intra_threads=workload.threads)
    tokenizer, new = Tokenizer.from_file(f"{models.folder(workload)}/tokenizer.json"), workload.shape[1]
    prompt = [tokenizer.id_to_token(token) for token in models.inputs(workload)[1][0]]
    if not new:
        options = {"max_length": 1, "include_prompt_in_result": False}
        return Variant(lambda _: generator.generate_batch([prompt], **options)[0].sequences_ids[0])

    def call(_: int) -> tuple[list[int], float]:
        # A static prompt is computed once, and only the tokens after the first are timed.
        steps = generator.generate_tokens(
            prompt[-1:], max_length=new + 1, min_length=new + 1, static_prompt=prompt[:-1] or None
        )
        tokens = [(step.token_id, perf_counter()) for step in steps]
        return [token for token, _ in tokens], (tokens[-1][1] - tokens[0][1]) * new / (len(tokens) - 1)

    return Variant(call, lambda result: result[0], lambda result: result[1])


def embed(workload: Workload, path: str, size: int) -> Variant:
    encoder, texts = (
        ctranslate2.Encoder(path, compute_type="float32", intra_threads=workload.threads),
        models.inputs(workload)[1],
    )

    def pooled(batch: list[list[int]]) -> list[np.ndarray]:
        states = np.asarray(encoder.forward_batch(batch).last_hidden_state)
        return [state[: len(ids)].mean(0) for state, ids in zip(states, batch, strict=True)]

    return Variant(lambda _: models.in_sorted_batches(texts, size, pooled))
