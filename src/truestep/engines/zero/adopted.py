"""An engine that a script made itself with `deepspeed.initialize`, as checkpoints and the loop see it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe.utils import is_moe_param
from deepspeed.runtime.utils import is_model_parallel_parameter
from torch import nn

from truestep.engines.ranks import Ranks
from truestep.engines.state import Shard
from truestep.engines.zero import internals
from truestep.errors import TrialError
from truestep.patching import patched


class NoOptimizer:
    """For an engine that is not trained. Its weights are saved all the same, as they may be a moving average."""

    param_groups: tuple[()] = ()


class AdoptedEngine:
    loss_scaler: Any = None  # the loss scale is saved with `counters`

    def __init__(self, name: str, engine: Any, ranks: Ranks, notify: Callable[[str], None]) -> None:
        if not isinstance(engine, deepspeed.DeepSpeedEngine):
            raise TrialError(
                f"`wrap_model_engine` got {type(engine).__name__}. Give the first result of `deepspeed.initialize`."
            )
        self.name, self.deepspeed = name, engine
        self.cleanup = contextlib.ExitStack()  # undoes the patches of the script's engine
        self.model: nn.Module = engine.module
        self.trains = getattr(engine, "basic_optimizer", None) is not None
        self.optimizer: Any = engine.basic_optimizer if self.trains else NoOptimizer()
        self.is_pipeline = isinstance(engine, deepspeed.PipelineEngine)
        self.stage = engine.stage_id if self.is_pipeline else 0
        stages = engine.num_stages if self.is_pipeline else 1
        self.has_the_loss = self.stage == stages - 1
        # Stages tell each other the shapes of their activations once.
        self.has_fixed_shapes = stages > 1 and not engine.dynamic_shape
        offloads = (engine.zero_offload_optimizer(), engine.zero_offload_param())
        self.shards_stay_valid = not any(offload and offload.device == "nvme" for offload in offloads)
        self._find_place(ranks)
        self.forward_needs_all_ranks = engine.zero_optimization_stage() == 3 or self.parts > 1 or stages > 1
        self._own_norm: torch.Tensor | None = None
        if self.trains:
            self._guard(stages, notify)

    @property
    def scheduler(self) -> Any:
        return self.deepspeed.lr_scheduler  # which a script may set after wrapping

    @scheduler.setter
    def scheduler(self, scheduler: Any) -> None:
        self.deepspeed.lr_scheduler = scheduler

    def describe(self) -> dict[str, Any]:
        return {"config": internals.stated_config(self.deepspeed), "replicas": self.replica[1]}

    # Checkpoints.

    def _find_place(self, ranks: Ranks) -> None:
        """Names the parameters so that one name has one value on all ranks."""
        engine = self.deepspeed
        replicas = dist.get_process_group_ranks(engine.seq_data_parallel_group or dist.group.WORLD)
        self.replica = (replicas.index(ranks.rank), len(replicas))
        named = dict(self.model.named_parameters())
        experts = {name: internals.expert_place(p) for name, p in named.items() if is_moe_param(p)}
        places = ranks.allgather((self.stage, replicas[0], max((size for _, size in experts.values()), default=1)))
        slices = sorted({first for stage, first, _ in places if stage == self.stage})
        self.parts = len(slices) * max(size for _, _, size in places)
        tied = {id(weight) for weight, _ in self.model.get_tied_weights_and_groups()} if self.is_pipeline else set()  # type: ignore[operator]
        self.parameters: dict[str, nn.Parameter] = {}
        for name, parameter in named.items():
            marks = [f"slice{slices.index(replicas[0])}"] if len(slices) > 1 else []
            if name in experts and experts[name][1] > 1:
                marks.append(f"experts{experts[name][0]}")
            if getattr(parameter, "ds_pipe_replicated", False) and id(parameter) not in tied:
                marks.append(f"stage{self.stage}")  # the rest of a tied layer is each stage's own
            self.parameters["@".join([name, *marks])] = parameter

    def shards(self, *, writing: bool = False) -> Iterator[Shard]:
        read = internals.shards if self.trains else internals.untrained_shards
        for shard in read(self.deepspeed, self.parameters, writing=writing):
            has_experts = any(is_moe_param(self.parameters[span.name]) for span in shard.spans)
            yield dataclasses.replace(shard, replicated=False) if has_experts else shard

    def counters(self) -> dict[str, Any]:
        counts = {name: getattr(self.deepspeed, name) for name in ("global_steps", "global_samples", "skipped_steps")}
        return {"engine": counts, "loss_scale": internals.loss_scale_state(self.deepspeed)}

    def restore_counters(self, counters: dict[str, Any]) -> None:
        engine = self.deepspeed
        for name, value in counters["engine"].items():
            setattr(engine, name, value)
        engine.micro_steps = engine.global_steps * engine.gradient_accumulation_steps()
        internals.restore_loss_scale(engine, counters["loss_scale"])

    # A batch.

    def begin_batch(self) -> None:
        self._steps_before, self._skipped_before = self.deepspeed.global_steps, self.deepspeed.skipped_steps
        self._learning_rate = float(self.optimizer.param_groups[0]["lr"])
        if self.is_pipeline:  # `seed_layers` seeds by this count, which validation raises and a resume forgets
            self.deepspeed.module.micro_offset = self._steps_before * self.deepspeed.gradient_accumulation_steps()

    @property
    def has_stepped(self) -> bool:
        return self.deepspeed.global_steps > self._steps_before

    @property
    def is_at_boundary(self) -> bool:
        return self.is_pipeline or internals.is_at_boundary(self.deepspeed)

    @property
    def was_skipped(self) -> bool:
        """Overflows while fp16 looks for its scale do not count: DeepSpeed raises if it finds none."""
        engine = self.deepspeed
        return engine.skipped_steps > self._skipped_before and not (
            engine.fp16_enabled() and engine.dynamic_loss_scale()
        )

    def figures(self) -> dict[str, float]:
        if not self.has_stepped:
            return {}
        norm = self.deepspeed.get_global_grad_norm() if self._own_norm is None else self._own_norm
        return {"learning_rate": self._learning_rate} | ({} if norm is None else {"grad_norm": float(norm)})

    @contextlib.contextmanager
    def other_shapes(self) -> Iterator[None]:
        """Validation may have its own micro-batch size."""
        if self.has_fixed_shapes:
            self.deepspeed.reset_activation_shape()
        yield
        if self.has_fixed_shapes:
            self.deepspeed.reset_activation_shape()

    # Where DeepSpeed would silently go wrong.

    def _guard(self, stages: int, notify: Callable[[str], None]) -> None:
        engine, limit = self.deepspeed, self.deepspeed.gradient_clipping()
        if limit and "gradient_clipping" not in internals.stated_config(engine):
            notify(f'DeepSpeed clips the gradient norm to {limit}: its config has no "gradient_clipping". 0 is off.')
        if engine.zero_optimization_stage() > 0:
            return
        internals.undo_hidden_step(engine)
        if stages > 1 and limit and not (engine.bfloat16_enabled() or engine.fp16_enabled()):
            notify("Clipping by the norm over all pipeline stages. DeepSpeed's own would miss the later ones here.")
            self.cleanup.enter_context(patched(engine, "clip_fp32_gradients", self._clip_over_stages))

    def _clip_over_stages(self) -> None:
        engine, grid = self.deepspeed, self.deepspeed.mpu
        trained = [parameter for parameter in self.model.parameters() if parameter.grad is not None]
        once_each = [
            parameter.grad
            for name, parameter in self.parameters.items()
            if parameter.grad is not None
            and (not getattr(parameter, "ds_pipe_replicated", False) or "@stage" in name)
            and (grid.get_slice_parallel_rank() == 0 or is_model_parallel_parameter(parameter))
        ]
        squared = nn.utils.get_total_norm(once_each).to(engine.device).square()
        dist.all_reduce(squared, group=grid.get_model_parallel_group())
        self._own_norm = squared.sqrt()
        nn.utils.clip_grads_with_norm_(trained, engine.gradient_clipping(), self._own_norm)
