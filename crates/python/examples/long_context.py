"""Spreads a prompt's keys over the ranks, and decodes after it: `torchrun --nproc-per-node 2 long_context.py`."""

import torch
import torch.distributed as dist

import tilewise

PROMPT, NEW_TOKENS, HEADS, KV_HEADS, DIM = 4096, 8, 8, 2, 64


def main() -> None:
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    # Each rank makes the whole context only so that it can check its results.
    torch.manual_seed(0)
    q, k, v = (torch.randn(PROMPT + NEW_TOKENS, heads, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS))
    whole = tilewise.attention(q, k.half(), v.half(), causal=True)

    cache = tilewise.KvCache(1, KV_HEADS, DIM)
    sequence = cache.create()
    prompt = tilewise.distributed.split(PROMPT, ranks)[rank]
    # New tokens go to the last rank. The others bring no query, and only lend their keys.
    count = 1 if rank == ranks - 1 else 0
    for own in [prompt, *(slice(token, token + count) for token in range(PROMPT, PROMPT + NEW_TOKENS))]:
        cache.append(sequence, 0, k[own], v[own])
        out = tilewise.distributed.cached_attention(cache, sequence, 0, q[own], causal=True)
        assert torch.equal(out, whole[own])

    print(f"rank {rank} holds {cache.length(sequence)} keys, and got the bits of one process")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
