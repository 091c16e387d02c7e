"""Before a job loads its weights: micro-batches that fit the memory that is free, or the flags that do."""

import logging
import math
import os
from typing import NamedTuple

import psutil
import torch

from truestep.config.job import Job
from truestep.config.layout import Layout
from truestep.engines.memory import free_host_memory, host_capacity
from truestep.errors import UsageError
from truestep.jobs.memory.advice import Adviser
from truestep.jobs.memory.estimate import CUDA_CONTEXT, Estimator
from truestep.jobs.prepare import PreparedData
from truestep.loop.state import LoopState
from truestep.loop.steps.planned import default_micro_batch_tokens
from truestep.models.loading import model_without_weights
from truestep.models.starting_point import StartingPoint

_PATCHES_A_TOKEN = 16  # at most so many pass a vision tower for each token that the language model gets


def memory_of_rank(device: torch.device, ranks_here: int) -> float:
    """Returns the bytes that a rank may use now, to compare with an estimate's peak."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) + CUDA_CONTEXT
    return free_host_memory() / ranks_here + psutil.Process().memory_info().rss


def capacity_of_rank(device: torch.device, ranks_here: int) -> float:
    """What a rank could have at best, if nothing else ran."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else host_capacity(ranks_here)


class _Verdict(NamedTuple):
    token_cap: int | None = None
    message: str | None = None
    is_refusal: bool = False


def fit_memory(job: Job, start: StartingPoint, data: PreparedData, state: LoopState, *, resumes: bool) -> None:
    """An estimate may be too high, so only a sure lower bound refuses a job. A resume may have no step left to take."""
    ranks, layout, here = state.ranks, state.layout, int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    shortage, capacity = ranks.max([-memory_of_rank(ranks.device, here), capacity_of_rank(ranks.device, here)])
    memory, verdict = -shortage, _Verdict()
    try:
        # The upper bound spares most jobs the trace.
        if ranks.is_chief and _upper_bound(job, start, data, layout, ranks.device.type) >= memory:
            adviser = Adviser(Estimator(job, start, data, ranks.device.type), layout, memory, free_host_memory() / here)
            verdict = _judge(adviser, math.inf if resumes else capacity)
    except UsageError:  # loading the model is about to say the same
        pass
    except Exception as error:  # any architecture may be here, and may fail in any way
        logging.getLogger(__name__).warning("The estimate of memory failed", exc_info=True)
        cause = f"it raises {type(error).__name__} without weights"
        verdict = _Verdict(message=f"The job's memory could not be estimated, as {cause}.")
    state.token_cap, message, is_refusal = ranks.broadcast(verdict)
    if message and is_refusal:
        raise UsageError(message)
    if message:
        state.notice(message)


def _judge(adviser: Adviser, capacity: float) -> _Verdict:
    estimator, layout, memory = adviser.estimator, adviser.layout, adviser.memory
    if (least := estimator.least(layout)) > capacity:
        need = f"A rank needs at least {_gb(least)} for weights, gradients and optimizer state"
        return _Verdict(None, f"{need}, and can have {_gb(capacity)} at most. {_remedy(adviser)}", is_refusal=True)
    found = estimator.within(layout, memory)
    cap = found.micro_batch_tokens if found != estimator.within(layout, math.inf) else None
    if found.needed > memory:
        need = f"Warning: a rank needs about {_gb(found.needed)}, and has {_gb(memory)}."
        return _Verdict(cap, f"{need} {_remedy(adviser)}")
    return _Verdict(cap, f"Micro-batches hold at most {cap} tokens, to fit a rank's {_gb(memory)}." if cap else None)


def _remedy(adviser: Adviser) -> str:
    if best := adviser.fastest():
        rounding = ", and change the result a little" if best.lean else ""
        return (
            f"In place of your own for the layout, these flags take {_gb(best.estimate.needed)}{rounding}: {best.flags}"
        )
    if flags := adviser.other_recipe():
        return f"No layout fits this many ranks. Another recipe, with other results, does: {flags}"
    return "No layout fits this many ranks. Try a higher --num_processes, or a lower --max_seq_length."


def _gb(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"


def _upper_bound(job: Job, start: StartingPoint, data: PreparedData, layout: Layout, device_type: str) -> float:
    """Bounds the memory from above: seven fp32 copies of each weight, and four of each matrix's output a token."""
    assert data.train is not None
    kind, trust = data.trial_class.model_kind, job.model.trust_remote_code
    model = model_without_weights(start.name, start.config, kind, dtype=torch.float32, trust_remote_code=trust)
    longest = int(data.train.lengths.max())
    tokens = layout.micro_batch_tokens or default_micro_batch_tokens(layout, device_type)
    tokens = max(tokens, longest * (layout.per_device_train_batch_size or 1))
    tokens *= _PATCHES_A_TOKEN if data.images else 1
    outputs = sum(each.numel() // each.shape[-1] for each in model.parameters() if each.dim() > 1)
    return 1e9 + 28 * sum(each.numel() for each in model.parameters()) + 16 * tokens * outputs
