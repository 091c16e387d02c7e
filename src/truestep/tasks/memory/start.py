"""Before a job loads its weights: micro-batches that fit the memory that is free, or a warning."""

import logging
import os

import psutil
import torch

from truestep.config.job import Job
from truestep.config.layout import Layout
from truestep.engines.memory import free_host_memory
from truestep.errors import UsageError
from truestep.loop.state import LoopState
from truestep.loop.steps.planned import DEFAULT_MICRO_BATCH_TOKENS
from truestep.models.loading import model_without_weights
from truestep.models.starting_point import StartingPoint
from truestep.tasks.memory.estimate import CUDA_CONTEXT, Estimator
from truestep.tasks.prepare import PreparedData


def memory_of_rank(device: torch.device, ranks_here: int) -> float:
    """What an estimate's peak may come to."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) + CUDA_CONTEXT
    return free_host_memory() / ranks_here + psutil.Process().memory_info().rss


def fit_memory(job: Job, start: StartingPoint, data: PreparedData, state: LoopState) -> None:
    ranks, layout = state.ranks, state.layout
    memory = -ranks.max([-memory_of_rank(ranks.device, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))])[0]

    def choose() -> tuple[int | None, str | None]:
        try:
            if _upper_bound(job, start, data, layout, ranks.device.type) < memory:  # which spares most jobs the trace
                return None, None
            estimator = Estimator(job, start, data, ranks.device.type)
            usual, found = estimator.within(layout, float("inf")), estimator.within(layout, memory)
        except UsageError:  # loading the model is about to say the same
            return None, None
        except Exception as error:  # any architecture may be here, and may fail in any way
            logging.getLogger(__name__).warning("The estimate of memory failed", exc_info=True)
            return (
                None,
                f"The job's memory could not be estimated, as it raises {type(error).__name__} without weights.",
            )
        cap = found.micro_batch_tokens if found != usual else None
        if found.peak > memory:
            return cap, (
                f"Warning: a rank needs about {found.peak / 1e9:.1f} GB, and has {memory / 1e9:.1f} GB. "
                "To find flags that fit, give these to `truestep plan` with --device_memory."
            )
        return cap, (cap and f"Micro-batches hold at most {cap} tokens, to fit a rank's {memory / 1e9:.1f} GB.") or None

    state.token_cap, notice = ranks.broadcast(choose() if ranks.is_chief else (None, None))
    if notice:
        state.notice(notice)


def _upper_bound(job: Job, start: StartingPoint, data: PreparedData, layout: Layout, device_type: str) -> float:
    """Seven fp32 copies of each weight, and for each token four of every matrix's output."""
    assert data.train is not None
    kind, trust = data.trial_class.model_kind, job.model.trust_remote_code
    model = model_without_weights(start.name, start.config, kind, dtype=torch.float32, trust_remote_code=trust)
    longest = int(data.train.lengths.max())
    tokens = layout.micro_batch_tokens or DEFAULT_MICRO_BATCH_TOKENS[device_type]
    tokens = max(tokens, longest * (layout.per_device_train_batch_size or 1))
    outputs = sum(each.numel() // each.shape[-1] for each in model.parameters() if each.dim() > 1)
    return 1e9 + 28 * sum(each.numel() for each in model.parameters()) + 16 * tokens * outputs
