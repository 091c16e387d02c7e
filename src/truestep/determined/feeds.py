"""What each rank's `train_batch` and `evaluate_batch` draw from."""

import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any, Self

from truestep.determined.context import DeepSpeedTrialContext, trial_state_of
from truestep.determined.loader import DataLoader, Position, all_passes, loading, one_pass, repeated
from truestep.determined.state import TrialState
from truestep.determined.trial import DeepSpeedTrial
from truestep.engines.agreement import failing_together
from truestep.errors import TrialError

_TRAINING, _VALIDATION = "build_training_data_loader", "build_validation_data_loader"


class TrainingFeed:
    """An endless iterator that counts what is really drawn, so that a resume skips just that."""

    def __init__(self, trial: DeepSpeedTrial, context: DeepSpeedTrialContext, *, resumes: bool) -> None:
        self._own = trial_state_of(context)
        self._context, self._mpu = context, self._own.mpu
        self.position: Position = (0, 0)
        self.examples_drawn = 0
        self._batches: Iterator[Any] | None = None
        with failing_together(context.distributed):
            self.loader = _build(trial, self._own, _TRAINING)
            own = self._measure(resumes)
        shares = [share for share in context.distributed.allgather(own) if share]
        if not shares:
            raise TrialError(f"No rank has training data. Return a loader from `{_TRAINING}`, and check `set_mpu`.")
        lengths = [length for length, _ in shares if length is not None]
        accumulation = context.get_num_micro_batches_per_slot()
        self.steps_per_epoch = max(min(lengths) // accumulation, 1) if lengths else None
        self.examples: int | None = shares[0][1]  # None for a foreign loader

    def _measure(self, resumes: bool) -> tuple[int | None, int | None] | None:
        """Counts this rank's micro-batches in a pass over the data, and the dataset's examples."""
        loader, context = self.loader, self._context
        if not isinstance(loader, DataLoader):
            return None if loader is None else (_length(loader), None)
        micro_batches, examples = len(loader), len(loader.dataset)  # type: ignore[arg-type]
        if (size := loader.batch_size) is not None:
            if size != (expected := context.get_train_micro_batch_size_per_gpu()):
                mismatch = f"loader from `{_TRAINING}` has batch_size {size}, and DeepSpeed's micro-batch is {expected}"
                if not resumes:
                    raise TrialError(
                        f"The {mismatch}, so a step would not have the configured batch. Give it "
                        "`context.get_train_micro_batch_size_per_gpu()`, or a `batch_sampler` for batches of your own."
                    )
                context.notice(f"Warning: the {mismatch}.")
            if self._own.needs_full_batches and (short := len(loader.sampler) % size):  # type: ignore[arg-type]
                context.notice(f"A pipeline needs full micro-batches, so each pass leaves out {short} examples.")
                micro_batches = len(loader.sampler) // size  # type: ignore[arg-type]
        if not micro_batches:
            raise TrialError(f"The loader from `{_TRAINING}` holds no micro-batch. Give it more data.")
        return micro_batches // self._mpu.data_parallel_world_size, examples

    def seek(self, position: Position) -> None:
        self.position, self._batches = position, None

    def close(self) -> None:
        self._batches = None  # dropping the iterator ends its workers

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._batches is None:
            self._batches = self._own_batches() if isinstance(self.loader, DataLoader) else self._foreign_batches()
        return next(self._batches)

    def _own_batches(self) -> Iterator[Any]:
        context, replica = self._context, self._mpu.data_parallel_rank
        seed = context.get_trial_seed()
        tickets = all_passes(self.loader, seed, self.position, full_only=self._own.needs_full_batches)
        # The workers run ahead, and the position must follow what the trial has drawn.
        ahead, drawn = itertools.tee(zip(*[tickets] * self._mpu.data_parallel_world_size, strict=True))
        for batch, turn in zip(loading(self.loader, (turn[replica] for turn in ahead), seed), drawn, strict=True):
            self.position = turn[-1].end
            self.examples_drawn += len(turn[replica].indices)
            yield batch

    def _foreign_batches(self) -> Iterator[Any]:
        for batch in repeated(self.loader, _TRAINING):
            self.examples_drawn += self._context.get_train_micro_batch_size_per_gpu()
            yield batch


class ValidationFeed:
    """Every rank makes the same number of calls, since a call may hold collectives. Fillers make up the shortfall."""

    def __init__(self, trial: DeepSpeedTrial, context: DeepSpeedTrialContext, *, sharded: bool) -> None:
        self._own = trial_state_of(context)
        self._context, replica = context, self._own.mpu.data_parallel_rank
        self._per_call = context.get_num_micro_batches_per_slot() if context.use_pipeline_parallel else 1
        with failing_together(context.distributed):
            self.loader = _build(trial, self._own, _VALIDATION)
            own = self._shard() if sharded and self.loader is not None else None
        shares = context.distributed.allgather((replica, own, self.loader is not None))
        self.exists = any(has_loader for _, _, has_loader in shares)
        sizes = {replica: sizes for replica, sizes, _ in shares if sizes is not None}
        counts = [len(each) // self._per_call for each in sizes.values()]
        # A pipeline averages over its replicas itself, so it can take no filler.
        self.calls = (min if context.use_pipeline_parallel else max)(counts, default=0)
        if sizes and not self.calls:
            raise TrialError(
                f"The loader from `{_VALIDATION}` is too short: each call of `evaluate_batch` takes "
                f"{self._per_call} micro-batches on each replica. Give it more data."
            )
        if unused := sum(len(each[self.calls * self._per_call :]) for each in sizes.values()):
            context.notice(f"A pipeline validates {self._per_call} micro-batches at a time, so {unused} are left out.")
        self._sizes = sizes.get(replica, [1] * self.calls * self._per_call)

    def _shard(self) -> list[int]:
        """Readies this replica's share, and returns its micro-batches' weights."""
        context, mpu = self._context, self._own.mpu
        if not isinstance(self.loader, DataLoader):
            if not (length := _length(self.loader)):
                raise TrialError(f"The loader from `{_VALIDATION}` is empty, or has no length. Give it a `__len__`.")
            self._batches: Iterable[Any] = self.loader
            return [1] * length
        tickets = one_pass(self.loader, context.get_trial_seed(), full_only=self._own.needs_full_batches)
        if len(tickets) < len(self.loader):
            context.notice("A pipeline needs full micro-batches, so validation leaves out its short last one.")
        own = tickets[mpu.data_parallel_rank :: mpu.data_parallel_world_size]
        self._batches = loading(self.loader, own or tickets[:1], context.get_trial_seed())
        return [len(ticket.indices) for ticket in own]

    def weight(self, call: int) -> int:
        """The examples in a call, or 0 for a filler."""
        return sum(self._sizes[call * self._per_call : (call + 1) * self._per_call])

    def iterator(self) -> Iterator[Any] | None:
        if self.loader is None:
            return None
        return itertools.islice(repeated(self._batches, _VALIDATION), self.calls * self._per_call)


def _build(trial: DeepSpeedTrial, own: TrialState, method: str) -> Any:
    loader = getattr(trial, method)() if own.mpu.should_build_data_loader else None
    if loader is None or isinstance(loader, DataLoader):
        return loader
    if not own.allows_foreign_loaders or not isinstance(loader, Iterable):
        raise TrialError(
            f"`{method}` returned a {type(loader).__module__}.{type(loader).__name__}, which truestep cannot shard or "
            "resume. Return a `truestep.DataLoader`, or shard a loader yourself and call "
            "`context.disable_dataset_reproducibility_checks()`."
        )
    return loader


def _length(loader: Any) -> int | None:
    try:
        return len(loader) if isinstance(loader, Sized) else None
    except TypeError:  # torch's loader over a stream
        return None
