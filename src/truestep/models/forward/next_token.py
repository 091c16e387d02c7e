"""The forward paths of a model that predicts each next token."""

import dataclasses
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import override

from truestep.data.example import IGNORED, Example
from truestep.engines.device_traits import traits_of
from truestep.errors import UsageError
from truestep.kernels.lm_head import ChunkedHead, LogitRule, Targets, cut_off, token_figures
from truestep.models.forward.batches import lay_out
from truestep.models.forward.check import Check
from truestep.models.forward.paths import ForwardPath
from truestep.models.forward.probe import LABELLED_TOKENS, Probe
from truestep.models.forward.split import gathered_rows, own_rows
from truestep.models.forward.trained_rows import plain_layer, trained_rows


def chosen_from(logits: Tensor, targets: Tensor, floors: Tensor | None) -> Tensor:
    """The targets' log-probabilities, from whole logits."""
    every = logits.log_softmax(-1)
    every = every if floors is None else cut_off(every, targets[:, None], floors[:, None])
    return every.gather(1, targets[:, None])[:, 0]


class NextTokenPath(ForwardPath):
    """Its shortcut is `chunked`: the model's body, then the head on labelled tokens only."""

    def __init__(self, model: Any, max_length: int) -> None:
        super().__init__(model, max_length)
        self.rule = LogitRule.of(self.model.config.get_text_config())

    @override
    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        # A token predicts the next one's label, and an example's last token predicts nothing.
        rows = [np.append(example.labels[1:], IGNORED) for example in examples]  # type: ignore[index]
        shifted = lay_out(rows, IGNORED, self.shape).flatten()
        labelled = (shifted != IGNORED).nonzero().flatten()
        return super().collate(examples) | {"labelled": labelled, "targets": shifted[labelled]}

    @override
    def logits(self, batch: dict[str, Any]) -> Tensor:
        """The logits that predict the labelled tokens, as [labelled tokens, vocabulary]."""
        if self.shortcut == "own":
            return self._forward(batch).flatten(0, 1)[batch["labelled"]].float()
        return self.rule.apply_(
            self.model.get_output_embeddings()(self.hidden_states(batch)[batch["labelled"]]).float()
        )

    def loss(self, batch: dict[str, Any]) -> Tensor:
        """The cross-entropy, summed over the labelled tokens."""
        if self.shortcut == "own":
            return nn.functional.cross_entropy(
                self._measured_logits(batch), batch["targets"], reduction="sum", label_smoothing=self.rule.smoothing
            )
        return self.head_loss(self.hidden_states(batch), batch)

    @override
    def head_loss(self, hidden: Tensor, batch: dict[str, Any]) -> Tensor:
        return self._head(hidden, batch)

    def log_probabilities(self, batch: dict[str, Any]) -> Tensor:
        """The log-probability of each labelled token, at the rule's temperature and above the batch's `floors`."""
        if self.shortcut == "own":
            logits = self._measured_logits(batch) / self.rule.temperature
            return chosen_from(logits, batch["targets"], batch.get("floors"))
        return self._head(self.hidden_states(batch), batch, by_token=True)

    def divergence(self, batch: dict[str, Any], teacher: Callable[[slice], Tensor]) -> Tensor:
        """With the shortcut: the divergence from the `teacher`'s log-probabilities, summed over the labelled tokens."""
        return self._head(self.hidden_states(batch), batch, teacher)

    def _measured_logits(self, batch: dict[str, Any]) -> Tensor:
        logits = self.logits(batch)
        if self.measures:
            own = logits.detach()
            batch["figures"] = [token_figures(own.log_softmax(-1), batch["targets"][:, None], own.mean(1))]
        return logits

    def _head(self, hidden: Tensor, batch: dict[str, Any], teacher: Any = None, *, by_token: bool = False) -> Tensor:
        """The ranks that split a row also share out its labelled tokens, and each gets the result for all."""
        head, count, peers = self.model.get_output_embeddings(), len(batch["labelled"]), self.peers
        own = own_rows(count, peers) if peers else slice(0, count)
        labelled, ids, floors, counts = (
            None if (each := batch.get(name)) is None else each[own]
            for name in ("labelled", "targets", "floors", "counts")
        )

        def teachers(rows: slice) -> Tensor:
            return teacher(slice(own.start + rows.start, min(own.start + rows.stop, own.stop)))

        batch["figures"] = figures = list[Tensor]()
        targets = Targets(ids, floors, teacher and teachers, figures.append if self.measures else None)  # type: ignore[arg-type]
        options = {"rows": trained_rows(head), "by_token": by_token, "counts": counts}
        result = plain_layer(head)(hidden.index_select(0, labelled), targets, self.rule, **options)  # type: ignore[arg-type]
        if not peers:
            return result
        if self.measures:
            figures[:] = [gathered_rows(torch.cat([result.new_empty(0, 3), *figures]), count, peers)]
        return gathered_rows(result, count, peers) if by_token else gathered_rows(result[None], peers.size, peers).sum()

    @override
    def example_for_check(self, ids: np.ndarray) -> Example:
        return Example(ids, np.where(np.arange(len(ids)) >= len(ids) - LABELLED_TOKENS, ids, IGNORED))

    @override
    def shortcuts(self, probe: Probe) -> tuple[list[str], str]:
        name = type(self.model).__name__
        if self._sees_the_future(probe):
            raise UsageError(f"{name} lets a token see the ones after it, so it is no causal language model.")
        if self._head_is_known(probe) and not probe.objection("chunked", packed=False):
            return ["chunked"], "chunked"
        probe.check.notify(f"{name} has a head of an unusual kind, so its full logits are computed.")
        return ["own"], "own"

    @override
    def fit_kernels(self, check: Check) -> None:
        if traits_of(check.device.type).compiles_head:
            self.rule = dataclasses.replace(self.rule, compiler=check.compiler)
        super().fit_kernels(check)

    @override
    def _take_shortcut(self) -> list[Any]:
        head = plain_layer(self.model.get_output_embeddings())
        if self.shortcut != "chunked":
            return []
        head.__class__ = ChunkedHead
        return [types.SimpleNamespace(remove=lambda: setattr(head, "__class__", nn.Linear))]

    def _head_is_known(self, probe: Probe) -> bool:
        """Whether `rule` does what the model does after its head. Large logits are put in, to show a soft cap."""
        head = self.model.get_output_embeddings()
        if type(linear := plain_layer(head)) not in (nn.Linear, ChunkedHead):
            return False
        ramp = torch.linspace(-60, 60, linear.out_features, device=probe.check.device)
        with head.register_forward_hook(lambda _, __, output: ramp.to(output.dtype).expand_as(output).clone()):
            found = probe.outputs(probe.examples[-1:])[0]
        return probe.check.agrees(found, self.rule.apply_(ramp.clone()))

    def _sees_the_future(self, probe: Probe) -> bool:
        example, other = probe.examples[:2]
        found = probe.outputs([Example(np.append(example.input_ids[:-1], other.input_ids[0]), example.labels)])
        return not probe.check.agrees(found, probe.expected[: len(found)])
