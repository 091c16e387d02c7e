"""Searches for the fastest flags under which a job fits a device."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from truestep.config.layout import NO_ZERO, SHORT_ROWS, Layout
from truestep.jobs.memory.estimate import Estimate, Estimator
from truestep.jobs.memory.sizes import is_quantized
from truestep.jobs.policy import can_hold_quantized

_ZERO = {"engine": "deepspeed"}
_OFFLOADED = _ZERO | {"offload_optimizer_device": "cpu"}
# Rules of thumb: a step's time against DDP's, and a micro-batch's fixed cost in tokens.
_Engines = list[tuple[dict[str, Any], float, int]]
_ON_DEVICE: _Engines = [
    ({"engine": "torch"}, 1.0, 256),
    (_ZERO | {"zero_stage": 1}, 1.02, 256),
    (_ZERO | {"zero_stage": 2}, 1.05, 512),
    ({"engine": "fsdp"}, 1.1, 1024),
]
_HOST = 8  # the GPUs that a host is taken to have
_BY_HOST: _Engines = [({"engine": "fsdp", "shard_size": _HOST}, 1.07, 512)]
_WITH_OFFLOAD: _Engines = [
    (_OFFLOADED | {"zero_stage": 2}, 2.5, 1024),
    (_OFFLOADED | {"zero_stage": 3, "offload_param_device": "cpu"}, 4.0, 2048),
]
_RECOMPUTING = 4 / 3
_SUGGESTED_RANK = 16
_LONG_ROW = 4096  # tokens. It is also the size of an MLP's tile


@dataclass(frozen=True)
class Advice:
    layout: Layout
    estimate: Estimate
    lean: dict[str, Any]  # the lean settings that it adds, which change how the run rounds
    is_regrouped: bool = False  # other ranks share a row than the job said, and accumulation keeps its global batch

    @property
    def flags(self) -> str:
        names = ["engine", "zero_stage", "offload_optimizer_device", "offload_param_device", "shard_size"]
        values = {name: getattr(self.layout, name) for name in names if not self.layout.deepspeed}
        values["gradient_checkpointing"] = self.layout.gradient_checkpointing
        values |= {name: own for name, usual in SHORT_ROWS.items() if (own := getattr(self.layout, name)) != usual}
        values["gradient_accumulation_steps"] = self.is_regrouped and self.layout.gradient_accumulation_steps
        values["micro_batch_tokens"] = self.estimate.micro_batch_tokens
        return _as_flags({name: value for name, value in values.items() if value and value != "none"} | self.lean)


@dataclass(frozen=True)
class Adviser:
    """Searches for flags that fit a rank's memory, given in bytes. `layout` has its precision resolved."""

    estimator: Estimator
    layout: Layout
    memory: float
    host_memory: float

    def fits(self, found: Estimate) -> bool:
        return found.needed <= self.memory and found.offloaded <= self.host_memory

    def fastest(self) -> Advice | None:
        """Lean settings come only after the layouts that keep the result, and offload only after those."""
        if self.layout.deepspeed:  # a DeepSpeed config is kept, as it may hold part of the recipe
            tiers: list[_Engines] = [[({}, 1.0, 512)]]
        else:
            ranks, has_host = self.layout.num_processes or 1, self.estimator.device_type == "cuda"
            by_host = _BY_HOST * (ranks > _HOST and not ranks % _HOST)
            tiers = [_ON_DEVICE[:1] if ranks == 1 else _ON_DEVICE + by_host, _WITH_OFFLOAD * has_host]
        settings: list[list[dict[str, Any]]] = [[{}], self._lean_settings()]
        rows = [{}, *self._for_long_rows()]
        found = (self._fastest_of(*each) for each in itertools.product(tiers, settings, rows))
        return next(filter(None, found), None)

    def other_recipe(self) -> str | None:
        """The flags of LoRA, or else of QLoRA, where that fits without offload."""
        job, start = self.estimator.job, self.estimator.start
        lora: dict[str, Any] = {} if job.model.lora_r or start.adapter else {"lora_r": _SUGGESTED_RANK}
        plain = dataclasses.replace(self.layout, **NO_ZERO, engine="torch")
        for changes in filter(None, (lora, None if is_quantized(job, start) else lora | {"load_in_4bit": True})):
            estimator = self.estimator.for_model(dataclasses.replace(job.model, **changes))
            if found := Adviser(estimator, plain, self.memory, host_memory=0).fastest():
                return f"{_as_flags(changes)} {found.flags}"
        return None

    def _for_long_rows(self) -> Iterator[dict[str, Any]]:
        """Ever more saving settings for a row that does not fit alone: split within a host, lean, and split further."""
        estimator, layout = self.estimator, self.layout
        if estimator.longest_example <= _LONG_ROW or not estimator.trace(layout).has_long_rows:
            return
        ranks, given = layout.num_processes or 1, layout.sequence_parallel_size
        heads = getattr(estimator.start.config.get_text_config(), "num_attention_heads", 1)
        sizes = [size for size in range(given, max(min(ranks, heads), given) + 1, given) if not ranks % size]
        near = [size for size in sizes if size <= max(_HOST, given)]
        tiled = {"mlp_tile_tokens": layout.mlp_tile_tokens or _LONG_ROW}
        lean = tiled | {"activation_offloading": True}
        ways = [
            *((size, {}) for size in near[1:]),
            (near[-1], tiled),
            *((size, lean) for size in sizes[len(near) - 1 :]),
        ]
        for size, own in ways:
            changes = own | {"gradient_checkpointing": True, "sequence_parallel_size": size}
            if size != given and (layout.gradient_accumulation_steps or not estimator.job.recipe.global_batch_size):
                changes["gradient_accumulation_steps"] = (layout.gradient_accumulation_steps or 1) * size // given
            yield changes

    def _lean_settings(self) -> list[dict[str, Any]]:
        """Lists each memory-saving setting that the job could add, and then both together."""
        job, layout, on_cpu = self.estimator.job, self.layout, self.estimator.device_type == "cpu"
        has_bf16 = layout.mixed_precision == "bf16" or (on_cpu and job.layout.mixed_precision == "auto")
        uses_nvme = layout.deepspeed and "nvme" in (layout.offload_optimizer_device, layout.offload_param_device)
        singles: list[dict[str, Any]] = []
        if layout.master_weights and has_bf16 and not uses_nvme:
            singles.append({"master_weights": False})
        if job.recipe.optim == "adamw" and not job.recipe.optim_args and not layout.deepspeed:  # which may name AdamW
            singles.append({"optim": "adamw_8bit"})
        return [*singles, singles[0] | singles[1]] if len(singles) == 2 else singles

    def _fastest_of(self, engines: _Engines, leans: list[dict[str, Any]], for_rows: dict[str, Any]) -> Advice | None:
        best, least = None, math.inf
        for layout, lean, factor, overhead in sorted(
            self._candidates(engines, leans, for_rows), key=lambda each: each[2]
        ):
            estimator = self.estimator.in_8_bits() if "optim" in lean else self.estimator
            if factor < least and self.fits(estimator.without_activations(layout)):
                found = estimator.within(layout, self.memory)
                if self.fits(found) and (cost := factor * (1 + overhead / found.heaviest_tokens)) < least:
                    best, least = Advice(layout, found, lean, "gradient_accumulation_steps" in for_rows), cost
        return best

    def _candidates(
        self, engines: _Engines, leans: list[dict[str, Any]], for_rows: dict[str, Any]
    ) -> Iterator[tuple[Layout, dict[str, Any], float, int]]:
        job, start = self.estimator.job, self.estimator.start
        ways = (True,) if for_rows or self.layout.activation_offloading else (False, True)
        for (own, factor, overhead), lean, recomputes in itertools.product(engines, leans, ways):
            changes = (own and NO_ZERO | own) | {"gradient_checkpointing": recomputes, "micro_batch_tokens": None}
            changes |= for_rows
            changes |= {"master_weights": False, "mixed_precision": "bf16"} if "master_weights" in lean else {}
            layout = dataclasses.replace(self.layout, **changes)
            if not is_quantized(job, start) or can_hold_quantized(job, start, layout):
                yield layout, lean, factor * (_RECOMPUTING if recomputes else 1), overhead


def _as_flags(values: dict[str, Any]) -> str:
    return " ".join(f"--{name} {str(value).lower()}" for name, value in values.items())
