"""What a `DeepSpeedTrial` has told its context, and where its training stands."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from truestep.config.layout import Layout
from truestep.data.batching.seeds import seed_generators
from truestep.determined.mpu import ModelParallelUnit
from truestep.errors import TrialError
from truestep.loop.state import LoopState

if TYPE_CHECKING:
    from truestep.engines.zero.adopted import AdoptedEngine


@dataclass(frozen=True)
class Experiment:
    """What a script gave to `init`."""

    hparams: Mapping[str, Any] | None = None
    exp_conf: Mapping[str, Any] | None = None
    layout: Layout | None = None


@dataclass
class TrialState:
    loop: LoopState
    experiment: Experiment
    mpu: ModelParallelUnit
    engines: dict[str, "AdoptedEngine"] = field(default_factory=dict)
    has_custom_mpu: bool = False
    accumulates_manually: bool = False
    allows_foreign_loaders: bool = False
    profiler: torch.profiler.profile | None = None
    initial_batch: int | None = None  # these three are set by `fit`
    batch_index: int | None = None
    steps_per_epoch: int | None = None

    def first(self, method: str) -> "AdoptedEngine":
        if not self.engines:
            raise TrialError(f"`{method}` needs an engine. Call `context.wrap_model_engine` first.")
        return self.engines["model"]

    @property
    def reports(self) -> bool:
        """All stages of a pipeline are told its loss, and only the last counts, or a sum would hold it many times."""
        return self.mpu.should_report_metrics and (self.has_custom_mpu or self.first("fit").has_the_loss)

    @property
    def needs_full_batches(self) -> bool:
        return any(engine.has_fixed_shapes for engine in self.engines.values())

    def seed(self, *place: int | str) -> None:
        """Ranks that share a stage and its data draw alike, as tensor parallelism needs."""
        where = self.mpu.data_parallel_rank, self.first("fit").stage
        seed_generators(self.loop.recipe.seed, *place, *where, device=self.loop.ranks.device)
