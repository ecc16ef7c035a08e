"""SmolLM2-135M as GGUF files. llama.cpp's own converter needs PyTorch, which these tests can do without."""

import json
import struct
from functools import cache
from pathlib import Path

import gguf
import numpy as np
from builds import TESTS, WORK, linked
from huggingface_hub import hf_hub_download
from running import quantize
from tokenizers import Tokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def read_json(name):
    return json.loads(Path(hf_hub_download(NAME, name)).read_text(encoding="utf-8"))


def text_tokens():
    words = (TESTS.parent / "LICENSE-APACHE").read_text().split()
    return Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json")).encode(" ".join(words)).ids


def bf16_tensors():
    data = np.memmap(hf_hub_download(NAME, "model.safetensors"), np.uint8, "r")
    [header_size] = struct.unpack("<Q", data[:8])
    for name, entry in json.loads(bytes(data[8 : 8 + header_size])).items():
        if name != "__metadata__":
            start, end = entry["data_offsets"]
            yield name, data[8 + header_size :][start:end].view(np.uint16).reshape(entry["shape"])


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@cache
def unquantized():
    config, vocabulary, path = (
        read_json("config.json"),
        read_json("tokenizer.json"),
        WORK / "smollm2-BF16.gguf",
    )
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    ids, special = vocabulary["model"]["vocab"], {token["id"] for token in vocabulary["added_tokens"]}
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types(
        [gguf.TokenType.CONTROL if i in special else gguf.TokenType.NORMAL for i in range(len(ids))]
    )
    writer.add_token_merges(vocabulary["model"]["merges"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, stored in bf16_tensors():
        # llama.cpp rotates adjacent pairs, where transformers pairs a head's two halves.
        count = heads.get(name.split(".")[-2])
        bits = (
            stored.reshape(count, 2, -1, stored.shape[1]).swapaxes(1, 2).reshape(stored.shape)
            if count
            else stored
        )
        own_name = names.get_name(name, try_suffixes=[".weight"])
        if bits.ndim == 1:
            writer.add_tensor(own_name, (bits.astype(np.uint32) << 16).view(np.float32))
        else:
            writer.add_tensor(own_name, bits.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16)
    finish(writer)
    return path


@cache
def quantized(mixture):
    file_type = gguf.LlamaFileType[f"MOSTLY_{mixture}"]
    return quantize(linked(), unquantized(), WORK / f"smollm2-{mixture}.gguf", file_type)


def random_adapter(path):
    """A LoRA adapter of rank 4, on every layer's queries."""
    config, random = read_json("config.json"), np.random.default_rng(1)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 4)
    for layer in range(config["num_hidden_layers"]):
        for half, shape in [("a", (4, config["hidden_size"])), ("b", (config["hidden_size"], 4))]:
            values = random.normal(0, 0.2, shape).astype(np.float16)
            writer.add_tensor(f"blk.{layer}.attn_q.weight.lora_{half}", values)
    finish(writer)
    return path
