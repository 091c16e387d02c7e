"""TRL's SFTTrainer, on the built-in loss of a language model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import trl
from typing_extensions import override

from truestep import hf
from truestep.data.example import Example
from truestep.loop.context import state_of
from truestep.tasks.pairs.sequences import sequences_of
from truestep.tasks.sft import Sft
from truestep.tasks.sft.trial import SftTrial
from truestep.trl.trainer import TaskTrainer
from truestep.trl.trial import TrlTrial, token_figures_of


class TrlSftTrial(TrlTrial, SftTrial):
    @override
    def measure(self, batch: Any) -> None:
        entropies, is_likeliest, _ = token_figures_of(batch)
        self.means.add("entropy", entropies, batch.get("counts"))
        self.means.add("mean_token_accuracy", is_likeliest, batch.get("counts"))

    @override
    def logs(self, own: Mapping[str, float]) -> dict[str, float]:
        logs, weight = super().logs(own), self.context.recipe.router_aux_loss_coef
        if weight and not own:  # a step, whose loss has that term
            logs["aux_loss"] = state_of(self.context).runtime.updates[-1].terms["router"] / weight
        return logs


class PackedSftTrial(TrlSftTrial):
    @override
    def prepare(self, examples: list[Any]) -> list[Any]:
        """A row that TRL has packed only says which texts a step has. The planner packs them anew."""
        return [text for row in examples for text in sequences_of(row)]


class SFTTrainer(TaskTrainer, trl.SFTTrainer, hf.Trainer):
    """Takes what `trl.SFTTrainer` takes."""

    task_class, runs_own_losses = Sft, True

    @override
    def example(self, row: Any, number: int) -> Example:
        if self.images:
            return self.images.sequences(row, number)[0]
        ends = {"ends": np.cumsum(row["seq_lengths"])} if "seq_lengths" in row else {}
        return Example(np.asarray(row["input_ids"]), np.asarray(row.get("labels", row["input_ids"])), extras=ends)

    @override
    def trial_class(self, *, streams: bool) -> type[TrlTrial]:
        is_packed = self.args.packing or self.args.eval_packing or "seq_lengths" in next(iter(self.train_dataset))
        return PackedSftTrial if is_packed else TrlSftTrial

    @override
    def readable(self, rows: Any) -> Any:
        return rows if rows.format["type"] == "custom" else super().readable(rows)  # a format would end its transform

    @override
    def beyond_the_task(self) -> str | None:
        return super().beyond_the_task() or (None if self.args.loss_type == "nll" else "loss_type='dft'")
