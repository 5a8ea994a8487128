"""A trainer's end of the weight transfer, over gloo. It stands in for vLLM's NCCL sender, which needs a second GPU."""

import socket
from datetime import timedelta

import torch
import torch.distributed as dist

from everyflop.distributed.collectives import Group


class GlooTrainer:
    """Building it waits for the engine's ranks, so send them `init_info` from another thread."""

    def __init__(self, init_info):
        address, port, size = (init_info[name] for name in ("master_address", "master_port", "world_size"))
        # Left to itself, the store listens on every interface.
        listener = socket.create_server((address, port))
        self.store = dist.TCPStore(
            address, port, size, True, timedelta(minutes=2), master_listen_fd=listener.detach(), use_libuv=False
        )
        self.group = Group.gloo(self.store, 0, size, loopback=True)

    def send(self, tensors, packing="split", limit=1 << 30):
        """`packing` is "split" as from vLLM 0.35, "whole" as before it, or "unpacked"."""
        waiting = torch.empty(0, dtype=torch.uint8)
        parts, limit = [waiting], 0 if packing == "unpacked" else limit
        for tensor in tensors:
            size = sum(map(len, parts))
            if packing == "split":
                parts.append(waiting.new_zeros(-size % 16))
            parts.append(tensor.detach().contiguous().view(-1).view(torch.uint8))
            if sum(map(len, parts)) > limit:
                *full, rest = torch.cat(parts).split(limit) if packing == "split" else (torch.cat(parts), waiting)
                for buffer in full:
                    self.group.broadcast(buffer, 0)
                parts = [rest]
        if sum(map(len, parts)):
            self.group.broadcast(torch.cat(parts), 0)

    def close(self):
        self.store = self.group = None
