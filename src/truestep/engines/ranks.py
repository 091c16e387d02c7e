"""This process among the others: its device, and the small messages by which ranks agree."""

import atexit
import contextlib
import os
import socket
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, Self, TypeVar

import torch
import torch.distributed as dist
from typing_extensions import override

from truestep.errors import UsageError

T = TypeVar("T")
_finished: list["Ranks"] = []


class Ranks:
    """Messages go over gloo on the CPU, so that agreeing on something never waits for a GPU."""

    device_group = ""  # for a mesh's sequence dimension: the name of the group that carries tensors between its ranks

    def __init__(self, device: torch.device, timeout: timedelta, groups: list[list[int]] | None = None) -> None:
        """`groups` divides the world's ranks. These are then the ranks of the group that this process is in."""
        groups = groups or [list(range(dist.get_world_size()))]
        members = next(group for group in groups if dist.get_rank() in group)
        self.device, self.rank, self.size = device, members.index(dist.get_rank()), len(members)
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self.is_chief = self.rank == 0
        self._timeout = timeout
        self._group = dist.new_subgroups_by_enumeration(groups, timeout, "gloo")[0] if self.size > 1 else None
        self._mesh: Mesh | None = None

    @property
    def mesh(self) -> "Mesh":
        return self._mesh or Mesh(data=self, sequence=NoOtherRanks(self.device))

    def arrange(self, sequence: int) -> None:
        """Gives each run of `sequence` neighbours the same examples. Every rank must call this."""
        if sequence == self.mesh.sequence.size:
            return
        rows = torch.arange(self.size).view(-1, sequence)  # [data, sequence]
        self._mesh = Mesh(*(Ranks(self.device, self._timeout, groups.tolist()) for groups in (rows.T, rows)))
        self._mesh.sequence.device_group = dist.new_subgroups_by_enumeration(rows.tolist(), self._timeout)[0].group_name

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """Deals the items out to the ranks in turn, and returns those that this rank gets."""
        return items[self.rank :: self.size]

    def get_rank(self) -> int:  # these three are Determined's spellings
        return self.rank

    def get_size(self) -> int:
        return self.size

    def get_local_rank(self) -> int:
        return self.local_rank

    def fork(self) -> Self:
        """The same ranks on a channel of their own, for another thread."""
        return type(self)(self.device, self._timeout)

    def close(self) -> None:
        if self._group is not None:
            dist.destroy_process_group(self._group)
        self.forget_group()

    def forget_group(self) -> None:
        self._group = self._mesh = None  # the last reference, so this waits for gloo's threads

    def sum(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, dist.ReduceOp.SUM)

    def max(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, dist.ReduceOp.MAX)

    def barrier(self) -> None:
        self.sum([0])

    def allgather(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank."""
        if self._group is None:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._group)
        return values

    def gather(self, value: T) -> list[T] | None:
        """Every rank's `value` on the chief, and None elsewhere."""
        values = self.allgather(value)
        return values if self.is_chief else None

    def broadcast(self, value: T) -> T:
        """The chief's `value`, on every rank."""
        return self.allgather(value if self.is_chief else None)[0]  # type: ignore[return-value]

    def send(self, value: Any, rank: int) -> None:
        dist.send_object_list([value], rank, self._group)

    def receive(self, rank: int) -> Any:
        dist.recv_object_list(values := [None], rank, self._group)
        return values[0]

    def take_chiefs(self, tensors: Iterable[torch.Tensor]) -> None:
        """Overwrites the tensors with the chief's. They cross the device one at a time, so no GPU holds them all."""
        for tensor in tensors if self.size > 1 else ():
            on_device = tensor.detach().to(self.device).contiguous()
            dist.broadcast(on_device, src=0)
            tensor.detach().copy_(on_device)

    def _reduce(self, values: Sequence[float], op: Any) -> list[float]:
        if self._group is None:
            return [float(value) for value in values]
        tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
        dist.all_reduce(tensor, op, group=self._group)
        return tensor.tolist()


class NoOtherRanks(Ranks):
    """For work of one process alone, whatever job it is part of."""

    def __init__(self, device: torch.device | None = None) -> None:
        self.device, self.rank, self.size, self.local_rank, self.is_chief = device or torch.device("cpu"), 0, 1, 0, True
        self._group = self._mesh = None

    @classmethod
    def first_of(cls, size: int) -> Self:
        """Passes for the first of so many ranks, to plan its work. It sends nothing."""
        (first := cls()).size = size
        return first

    @override
    def arrange(self, sequence: int) -> None:
        self._mesh = Mesh(NoOtherRanks(self.device), self.first_of(sequence))


class Mesh(NamedTuple):
    """The ranks that differ from this one along each dimension. Weights are replicated or sharded over all."""

    data: Ranks  # each has other examples. "My share of the data" and "the sum over all examples" go by these
    sequence: Ranks  # all have the same examples


@contextlib.contextmanager
def join_ranks(timeout_seconds: int, kind: type[Ranks] = Ranks, *, on_cpu: bool = False) -> Iterator[Ranks]:
    """Joins the launcher's process group, or makes a group of one.

    The group lasts as long as the process, because DeepSpeed keeps it in globals and a script may train twice.
    """
    device = torch.device("cpu") if on_cpu else own_device()
    # Longer than the watchdog's limit, which can say where each rank is stuck.
    timeout = timedelta(seconds=timeout_seconds + 30)
    if not dist.is_initialized():
        options: dict[str, Any] = {"backend": "nccl" if device.type == "cuda" else "gloo", "timeout": timeout}
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            loopback = next((name for _, name in socket.if_nameindex() if name.startswith("lo")), "lo")
            os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)
            options.update(store=dist.HashStore(), rank=0, world_size=1)
        dist.init_process_group(**options)
    ranks = kind(device, timeout)
    yield ranks
    # Not after an error: the other ranks may be inside a collective, and closing would wait for them.
    ranks.barrier()
    if not _finished:
        atexit.register(_leave)
    _finished.append(ranks)


def _leave() -> None:
    """A gloo thread that frees its last message while Python shuts down aborts the process."""
    for ranks in _finished:
        ranks.forget_group()
    if dist.is_initialized():
        dist.destroy_process_group()


def own_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    local_rank, devices = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if local_rank >= devices:
        raise UsageError(
            f"Local rank {local_rank} has no GPU: this host shows {devices}. "
            'Lower --num_processes, or set CUDA_VISIBLE_DEVICES="" to use the CPU.'
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)
