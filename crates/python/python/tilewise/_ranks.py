"""Messages between the ranks of a process group.

Ranks talk to each other directly, never round a ring, so each notices for itself when one dies.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

NOTICE_BYTES = 512
# Far from the default of 0, so that a receive of the caller's own takes none of our messages.
TAG = 2**31 - 2
UNSENT_TAG = 2**31 - 1


class Ranks:
    def __init__(self, group: dist.ProcessGroup | None, timeout: timedelta) -> None:
        self.group = group
        self.timeout = timeout
        self.own = dist.get_rank(group)
        if self.own < 0:
            raise ValueError("this process is not in the group")
        self.others = [rank for rank in range(dist.get_world_size(group)) if rank != self.own]

    def exchange(self, sent: Mapping[int, Tensor], received: Mapping[int, Tensor]) -> None:
        """Sends each rank its tensor, and fills each rank's.

        A failure is raised only after the other transfers, or their ranks would blame this one for it.
        """
        receives = {
            rank: partial(dist.irecv, tensor, group=self.group, group_src=rank, tag=TAG)
            for rank, tensor in received.items()
        }
        sends = {
            rank: partial(dist.isend, tensor, group=self.group, group_dst=rank, tag=TAG)
            for rank, tensor in sent.items()
        }
        pending, failures = [], []
        for rank, start in [*receives.items(), *sends.items()]:
            try:
                pending.append((rank, start()))
            except RuntimeError as error:
                failures.append((rank, error))
        for rank, work in pending:
            try:
                if work is not None:
                    work.wait(self.timeout)
            except RuntimeError as error:
                failures.append((rank, error))
        if failures:
            self._hang_up()
            rank, cause = failures[0]
            raise RuntimeError(f"rank {rank} has died or does not answer: {cause}") from cause

    def _hang_up(self) -> None:
        """Wakes the ranks that missed a failure, and went on to wait for this one.

        Gloo has no call for it, but closes all of a rank's connections when any wait times out.
        """
        for rank in self.others:
            with suppress(RuntimeError):
                work = dist.irecv(torch.empty(1), group=self.group, group_src=rank, tag=UNSENT_TAG)
                if work is not None:
                    work.wait(timedelta(milliseconds=1))

    def announce(self, notice: Any, failure: Exception | None = None) -> list[Any]:
        """Returns every rank's short notice. If any rank has a failure instead, all of them raise it."""
        cause = None if failure is None else str(failure).encode("ascii", "replace").decode()[:200]
        text = json.dumps([cause, None if failure else notice], separators=(",", ":")).encode()
        if len(text) > NOTICE_BYTES:
            return self.announce(None, ValueError("the arguments are too long to describe"))
        own = torch.frombuffer(bytearray(text.ljust(NOTICE_BYTES)), dtype=torch.uint8)
        others = {rank: torch.empty_like(own) for rank in self.others}
        self.exchange(dict.fromkeys(self.others, own), others)

        texts = {rank: bytes(tensor.tolist()) for rank, tensor in others.items()} | {self.own: text}
        notices = [json.loads(texts[rank]) for rank in sorted(texts)]
        for rank, (cause, _) in enumerate(notices):
            if cause is not None:
                raise ValueError(f"on rank {rank}, {cause}") from failure
        return [notice for _, notice in notices]
