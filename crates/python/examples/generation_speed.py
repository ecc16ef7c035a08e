"""Times transformers with its own attention and with ours, on a long prompt and the tokens after it."""

from statistics import median
from time import perf_counter
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import tilewise

MODEL, PROMPT, NEW_TOKENS, ROUNDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 4096, 32, 3


@torch.inference_mode()
def tokens_a_second(model: Any, ids: torch.Tensor) -> tuple[float, float]:
    start = perf_counter()
    cache = model(ids[:, :PROMPT], logits_to_keep=1).past_key_values
    middle = perf_counter()
    for token in ids[:, PROMPT:].split(1, dim=1):
        model(token, past_key_values=cache)
    return PROMPT / (middle - start), NEW_TOKENS / (perf_counter() - middle)


def main() -> None:
    tilewise.transformers.register()
    models = {
        name: AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation=name)
        for name in ("sdpa", "tilewise")
    }
    ids = torch.randint(1000, (1, PROMPT + NEW_TOKENS))
    rounds = [{name: tokens_a_second(model, ids) for name, model in models.items()} for _ in range(ROUNDS)]
    for name in models:
        prompt, decode = map(median, zip(*(speeds[name] for speeds in rounds), strict=True))
        print(f"{name:9} prompt {prompt:6.1f}, decode {decode:5.1f} tokens a second")


if __name__ == "__main__":
    main()
