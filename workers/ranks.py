"""The tensor-parallel group: its rendezvous and its collectives."""

import os
import socket
from dataclasses import dataclass
from datetime import timedelta
from ipaddress import ip_address

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import TCPStore  # pyright: ignore[reportPrivateImportUsage]

# Far longer than any real wait, because it is the supervisor that detects a stuck rank.
COLLECTIVE_TIMEOUT = timedelta(hours=1)


@dataclass(frozen=True)
class Ranks:
    """This worker's place in the group. With one rank, every collective is a no-op."""

    rank: int = 0
    size: int = 1

    def all_reduce(self, x: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(x)
        return x

    def broadcast(self, x: Tensor, source: int) -> Tensor:
        if self.size > 1:
            dist.broadcast(x, source)
        return x

    def all_gather_rows(self, x: Tensor, counts: list[int]) -> Tensor:
        """Concatenates each rank's x[: counts[rank]]. Every x has the same shape."""
        if self.size == 1:
            return x
        parts = [x.new_empty(x.shape) for _ in counts]
        dist.all_gather(parts, x.contiguous())
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    def all_gather_columns(self, x: Tensor, widths: list[int]) -> Tensor:
        """Concatenates each rank's x [rows, widths[rank]] along the columns."""
        if self.size == 1:
            return x
        padded = F.pad(x, (0, max(widths) - x.shape[1]))
        parts = [torch.empty_like(padded) for _ in widths]
        dist.all_gather(parts, padded)
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)


ALONE = Ranks()


class Rendezvous:
    """Where the ranks find each other. Rank 0 listens, and the core passes its port on."""

    def __init__(self, ranks: Ranks, host: str) -> None:
        self._ranks = ranks
        self._host = host
        self._store: TCPStore | None = None
        self.port = 0
        if ranks.size > 1 and ranks.rank == 0:
            # TCPStore's own socket would listen on every interface.
            listener = socket.create_server((host, 0))
            self.port = listener.getsockname()[1]
            self._store = TCPStore(
                host,
                self.port,
                is_master=True,
                wait_for_workers=False,
                master_listen_fd=listener.detach(),
            )

    def join(self, host: str, port: int, device: torch.device) -> None:
        if self._ranks.size == 1:
            return
        if ip_address(socket.gethostbyname(self._host)).is_loopback:
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(variable, socket.if_indextoname(1))
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=self._store or TCPStore(host, port),
            rank=self._ranks.rank,
            world_size=self._ranks.size,
            timeout=COLLECTIVE_TIMEOUT,
        )
