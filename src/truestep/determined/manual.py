"""Leaves the process group to the script, which may start it before `init` or inside its trial."""

import contextlib
import os
import sys
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from typing_extensions import override

from truestep.engines.ranks import Ranks, join_ranks
from truestep.errors import TrialError

_VARIABLES = ("TRUESTEP_MANUAL_INIT_DISTRIBUTED", "DET_MANUAL_INIT_DISTRIBUTED")


def is_awaited() -> bool:
    return any(os.environ.get(name) for name in _VARIABLES) and not dist.is_initialized()


def require_group() -> None:
    if not dist.is_initialized():
        name = next((name for name in _VARIABLES if os.environ.get(name)), _VARIABLES[0])
        raise TrialError(
            f"{name} is set, and the script has not started the process group. Call `deepspeed.init_distributed()` or "
            "`torch.distributed.init_process_group()` before it builds an engine, or unset the variable."
        )


class LateRanks(Ranks):
    """Ranks that set the run up over a group of their own, and later go on over the script's."""

    _channel: Any = None

    @property  # type: ignore[explicit-override]  # mypy misses the mark on a property that has a setter
    @override
    def _group(self) -> Any:
        require_group()
        if self._channel is None and self.size > 1:
            self._channel = dist.new_group(backend="gloo", timeout=self._timeout)
        return self._channel

    @_group.setter
    def _group(self, group: Any) -> None:
        self._channel = group

    @contextlib.contextmanager
    def handed_over(self) -> Iterator[None]:
        self.barrier()
        dist.destroy_process_group()
        self._channel = None
        with contextlib.ExitStack() as stack:
            if "deepspeed" in sys.modules:  # which would start a group by itself, in whatever way it guesses
                from truestep.engines.zero.internals import before_implicit_start

                stack.enter_context(before_implicit_start(require_group))
            yield


@contextlib.contextmanager
def join_for_now(timeout_seconds: int) -> Iterator[Ranks]:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        timeout = timedelta(seconds=timeout_seconds)
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        # Under a prefix, or the script's group would find this one's stale addresses in the launcher's store.
        store = dist.PrefixStore(f"truestep-setup-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    with join_ranks(timeout_seconds, LateRanks) as ranks:
        yield ranks
