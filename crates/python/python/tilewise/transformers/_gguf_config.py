"""What a GGUF file's metadata says about a decoder, in transformers' terms. Defaults are llama.cpp's."""

from typing import Any

from transformers import AutoConfig

MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "gemma2": "gemma2",
    "gemma3": "gemma3_text",
}
# Keys that start so describe the file or its tokenizer.
DESCRIPTIONS = (
    "general",
    "tokenizer",
    "split",
    "quantize",
    "imatrix",
    "training",
    "mradermacher",
    "nicoboss",
    "unsloth",
)
# Converters write these, and llama.cpp does not apply them when these families generate text.
IGNORED = (
    "pooling_type",
    "tensor_data_layout",
    "use_parallel_residual",
    "attention.layer_norm_epsilon",
    "attention.sliding_window",
    "rope.scaling.finetuned",
)


class Keys:
    """The keys under the architecture's name. Each must be read, since one that is not may change the result."""

    def __init__(self, metadata: dict[str, Any], architecture: str) -> None:
        self._prefix = f"{architecture}."
        self._unread = {
            key: value for key, value in metadata.items() if key.partition(".")[0] not in DESCRIPTIONS
        }

    def get(self, name: str, default: Any = ...) -> Any:
        value = self._unread.pop(self._prefix + name, default)
        if value is ...:
            raise ValueError(f"the file lacks the key {self._prefix}{name}")
        return value

    def only(self, name: str, *allowed: Any) -> Any:
        value = self.get(name, allowed[0])
        if value not in allowed:
            raise ValueError(f"{self._prefix}{name} is {value!r}, but only {allowed} can be loaded")
        return value

    def check_all_are_read(self) -> None:
        for key in self._unread:
            if key.removeprefix(self._prefix) not in IGNORED:
                raise ValueError(
                    f"the file has the key {key}, which is not implemented and may change the result"
                )


def read_config(metadata: dict[str, Any], shapes: dict[str, list[int]]) -> Any:
    architecture = metadata.get("general.architecture")
    if architecture not in MODEL_TYPES:
        raise ValueError(
            f"the file's architecture is {architecture}, but one of {', '.join(MODEL_TYPES)} is expected"
        )
    if "token_embd.weight" not in shapes:
        raise ValueError("the file lacks the tensor token_embd.weight")
    keys, vocabulary = Keys(metadata, architecture), shapes["token_embd.weight"][0]
    hidden, heads, layers = (
        keys.get("embedding_length"),
        keys.get("attention.head_count"),
        keys.get("block_count"),
    )
    if not all(type(size) is int and size > 0 for size in (hidden, heads, layers)) or layers > len(shapes):
        raise ValueError(
            f"the file has {layers} blocks, {heads} heads and a width of {hidden}, which cannot be"
        )
    head_dim, positions = keys.get("attention.key_length", hidden // heads), keys.get("context_length")
    keys.only("attention.value_length", head_dim)
    keys.only("rope.dimension_count", head_dim)
    keys.only("vocab_size", vocabulary)
    keys.only("attention.causal", True)
    settings = {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": keys.get("feed_forward_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": keys.get("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": positions,
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rotary(keys, positions),
        "tie_word_embeddings": "output.weight" not in shapes,
        "bos_token_id": metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": _end_tokens(metadata),
        "pad_token_id": metadata.get("tokenizer.ggml.padding_token_id"),
    }
    if architecture == "qwen3moe":
        settings |= _experts(keys)
    elif architecture.startswith("gemma"):
        settings |= _gemma(keys, architecture == "gemma2", settings)
    keys.check_all_are_read()
    return AutoConfig.for_model(MODEL_TYPES[architecture], **settings)


def _end_tokens(metadata: dict[str, Any]) -> list[int] | int | None:
    named = (metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom"))
    ids = [token for token in dict.fromkeys(named) if token is not None]
    return ids if len(ids) > 1 else next(iter(ids), None)


def _rotary(keys: Keys, positions: int) -> dict[str, Any]:
    rotary = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", 10_000.0)}
    kind = keys.only("rope.scaling.type", "linear", "none", "yarn")
    factor = keys.get("rope.scaling.factor", keys.get("rope.scale_linear", 0))
    trained = keys.get("rope.scaling.original_context_length", 0) or positions
    if kind == "none" or factor in (0, 1):
        return rotary
    rotary |= {"rope_type": kind, "factor": factor}
    return rotary | {"original_max_position_embeddings": trained} if kind == "yarn" else rotary


def _experts(keys: Keys) -> dict[str, Any]:
    return {
        "num_experts": keys.get("expert_count"),
        "num_experts_per_tok": keys.get("expert_used_count"),
        "moe_intermediate_size": keys.get("expert_feed_forward_length"),
        "norm_topk_prob": keys.get("expert_weights_norm", True),
    }


def _gemma(keys: Keys, is_gemma_2: bool, settings: dict[str, Any]) -> dict[str, Any]:
    layers, rotary = settings["num_hidden_layers"], settings["rope_parameters"]
    window = keys.get("attention.sliding_window", 4096 if is_gemma_2 else 0)
    pattern = keys.get("attention.sliding_window_pattern", 2 if is_gemma_2 else 6)
    if not isinstance(pattern, list):
        pattern = [pattern == 0 or (layer + 1) % pattern > 0 for layer in range(layers)]
    # The file does not record the scale of the scores, so the 27B models are known by their layers.
    is_27b = layers == (46 if is_gemma_2 else 62)
    width = settings["hidden_size"] // settings["num_attention_heads"] if is_27b else settings["head_dim"]
    own = {
        "sliding_window": window or settings["max_position_embeddings"],
        "layer_types": [
            "sliding_attention" if is_local and window else "full_attention" for is_local in pattern
        ],
        "query_pre_attn_scalar": width,
        "final_logit_softcapping": keys.get("final_logit_softcapping", 30.0 if is_gemma_2 else 0) or None,
    }
    if is_gemma_2:
        keys.only("rope.freq_base_swa", rotary["rope_theta"])
        return own | {"attn_logit_softcapping": keys.get("attn_logit_softcapping", 50.0) or None}
    local = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", 10_000.0)}
    return own | {"rope_parameters": {"full_attention": rotary, "sliding_attention": local}}
