"""Which ranks share data, load it and report."""

from dataclasses import dataclass
from typing import Any


@dataclass
class ModelParallelUnit:
    """This rank's part in a model that is spread over ranks. Those with one `data_parallel_rank` get the same data."""

    data_parallel_rank: int
    data_parallel_world_size: int
    should_report_metrics: bool
    should_build_data_loader: bool


def make_data_parallel_mpu(dist_context: Any) -> ModelParallelUnit:
    """From `context.distributed`: every rank has the whole model, and its own data."""
    return ModelParallelUnit(dist_context.rank, dist_context.size, True, True)


def make_deepspeed_mpu(topology: Any) -> ModelParallelUnit:
    """From a pipeline engine's `mpu`: the first stage takes the inputs, and the last one the labels."""
    is_at_an_end = topology.get_pipe_parallel_rank() in (0, topology.get_pipe_parallel_world_size() - 1)
    return ModelParallelUnit(
        data_parallel_rank=topology.get_data_parallel_rank(),
        data_parallel_world_size=topology.get_data_parallel_world_size(),
        should_report_metrics=True,
        should_build_data_loader=is_at_an_end and topology.get_slice_parallel_rank() == 0,
    )
