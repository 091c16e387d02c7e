"""The start-up check of a loss that we did not write, and the fastest way that passes it."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from truestep.engines.base import Engine, evaluating
from truestep.engines.hardware import to_device
from truestep.engines.losses import Losses, named_sums
from truestep.kernels.dropout import Draws
from truestep.models.forward.check import Check
from truestep.models.forward.padded.body import BodyPath, CausalBodyPath, PackedBody, RowSeeds
from truestep.models.forward.padded.head import FusedHead
from truestep.models.forward.probe import check_masks, choose_path, reaches_of
from truestep.patching import patched

Loss = Callable[[nn.Module, Any], Losses]
_SAME_ARITHMETIC = 1e-5  # between two losses from the same hidden states
_SAME_IN_16_BITS = 1e-3
_LONGEST_CHECKED_REACH = 4096


class PackedLoss:
    """A loss that runs its model on the fast paths. It is called like the loss that it was made from."""

    def __init__(self, loss: Loss, body: PackedBody | None = None) -> None:
        self.loss, self.body = loss, body
        self.packs = False
        self.head: FusedHead | None = None

    def __call__(self, model: nn.Module, batch: Any, seeds: RowSeeds | None = None) -> Losses:
        if self.body is None:
            return self.loss(model, batch)
        self.body.packs, self.body.seeds, self.body.draws = self.packs, seeds, Draws()
        self.body.path.inputs(None)  # for a model that calls a part of its body
        try:
            with self._forward_for(self.body), self.body.path.masks.of(self.body.draws):
                return self.loss(model, batch)
        finally:
            self.body.packs = False

    def check_masks(self, engine: Engine) -> None:
        """Call this once the model has our dropout. A later call with `seeds` gets the examples' own masks."""
        if not (self.body and self.packs):
            return
        with evaluating([model := self.body.path.model]), self.body.paused():
            model.train()
            check_masks(self.body.path, Check.on(engine))

    def _forward_for(self, body: PackedBody) -> contextlib.AbstractContextManager[None]:
        if not self.head and body.path.shortcut != "early":
            return contextlib.nullcontext()
        wrapper, model = self.head.forward if self.head else body.under_own_head, body.path.model
        return patched(model, "forward", functools.partial(wrapper, model.forward))


def fastest_loss(engine: Engine, loss: Loss, batch: Any) -> PackedLoss:
    notify, models = engine.runtime.notify, _transformers_in(engine.model)
    if len(models) != 1 or models[0].main_input_name != "input_ids" or models[0].config.is_encoder_decoder:
        notify("Not packing: that needs one transformers model that reads tokens, and is no encoder-decoder.")
        return PackedLoss(loss)
    check, found = Check.on(engine, computing_dtype(engine)), list[PackedLoss]()
    packing = _PackingCheck(engine, check, loss, to_device(batch, check.device))
    with contextlib.ExitStack() as undo:
        if objection := check.objection(
            lambda: found.append(packing.fastest(models[0], undo)), "in the start-up check"
        ):
            notify(f"Not packing: with {type(models[0]).__name__}, {objection}.")
            return PackedLoss(loss)
        engine.cleanup.push(undo.pop_all())
    return found[0]


def computing_dtype(engine: Engine) -> torch.dtype:
    """The type that the model computes in. A frozen base may be narrower than the run's precision."""
    narrow = (each.dtype for each in engine.model.parameters() if each.dtype in (torch.bfloat16, torch.float16))
    return next(narrow, engine.runtime.dtype)


def _has_its_librarys_forward(model: nn.Module) -> bool:
    return type(model).forward.__module__.startswith("transformers.")


def _transformers_in(module: nn.Module) -> list[Any]:
    if isinstance(module, transformers.PreTrainedModel):
        return [module]
    return list(dict.fromkeys(found for child in module.children() for found in _transformers_in(child)))


class _PackingCheck:
    def __init__(self, engine: Engine, check: Check, loss: Loss, batch: Any) -> None:
        self._engine, self._check, self._loss, self._batch = engine, check, loss, batch
        self._tolerance = check.tolerance

    def fastest(self, model: Any, undo: contextlib.ExitStack) -> PackedLoss:
        plain, own = self._observe(model.base_model, PackedLoss(self._loss))
        # Later rows may be longer than these, and are packed only as far as the check has gone.
        reaches = [reach for reach in reaches_of(model.config) if reach <= _LONGEST_CHECKED_REACH]
        longest = max([*(hidden.shape[-2] for hidden in own), *reaches], default=1024)
        path = (CausalBodyPath if model.can_generate() else BodyPath)(model, 2 ** longest.bit_length())
        undo.callback(path.close)
        choose_path(path, self._check, packing=self._engine.runtime.layout.packing, makes_batches=False)
        fast = PackedLoss(self._loss, body := PackedBody(path))
        undo.callback(body.close)
        if path.shape.packed and (objection := self._try_packing(fast, body, plain, own)):
            fast.packs = False
            self._check.notify(f"Not packing: with {type(model).__name__}, {objection}.")
        if path.shortcut == "chunked" and _has_its_librarys_forward(model):
            self._try_fused_head(fast, body, plain)
        return fast

    def _try_packing(self, fast: PackedLoss, body: PackedBody, plain: float, own: list[Tensor]) -> str | None:
        masks: list[Tensor] = []

        def note(hidden: Tensor, mask: Tensor) -> Tensor:
            masks.append(mask)
            return hidden

        fast.packs = body.takes_padding = body.takes_left_padding = True
        body.after = note
        packed, found = self._observe(body.path.model.base_model, fast)
        body.after, masks = None, list(dict.fromkeys(masks))
        if not masks or len(masks) != len(own):
            return "the loss gives the model other inputs than tokens and their mask"
        body.takes_left_padding = any(not mask[:, 0].all() for mask in masks)
        errors = [(a[mask] - b[mask]).norm() / b[mask].norm() for a, b, mask in zip(found, own, masks, strict=True)]
        if not self._agreed(max(errors) <= self._tolerance):
            return "an example's outputs depend on its padding"
        body.takes_padding = not all(mask.all() for mask in masks)
        if body.takes_padding and not self._reads_only(fast, body, packed, lambda mask: mask):
            return "the loss reads the padding's outputs"
        if not self._are_close(packed, plain, self._tolerance):
            return "the loss differs on a pack"
        may_cut = len(masks) == 1 and not body.takes_left_padding and not isinstance(body.path, CausalBodyPath)
        model = body.path.model
        has_own_head = model is not model.base_model and _has_its_librarys_forward(model)
        may_cut = may_cut and has_own_head and body.path.attention_output() is not None
        if may_cut and self._reads_only(fast, body, packed, lambda mask: mask.cumsum(1).eq(1) & mask):
            body.path.switch("early", packed=True)
            if not self._gives(fast, packed, self._tolerance):
                body.path.switch("own", packed=True)
        self._packed = packed
        return None

    def _try_fused_head(self, fast: PackedLoss, body: PackedBody, plain: float) -> None:
        fast.head = head = FusedHead(body)
        limit = _SAME_ARITHMETIC if self._check.dtype == torch.float32 else _SAME_IN_16_BITS
        if not self._gives(fast, self._packed if fast.packs else plain, limit) or head.gave_logits or not head.calls:
            fast.head = None
            self._check.notify("The full logits are computed, as the loss is not the model's own alone.")

    def _reads_only(self, fast: PackedLoss, body: PackedBody, loss: float, kept: Callable[[Tensor], Tensor]) -> bool:
        """Whether the loss stays the same if noise replaces all but the `kept` states: exact in any precision."""
        noise = functools.cache(lambda shape: torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 3)
        with patched(body, "after", lambda own, mask: own.where(kept(mask)[..., None], noise(own.shape).to(own))):
            return self._gives(fast, loss, _SAME_ARITHMETIC)

    def _gives(self, fast: PackedLoss, expected: float, limit: float) -> bool:
        try:
            return self._are_close(self._measure(fast), expected, limit)
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError):
            return False

    def _observe(self, body: nn.Module, loss: PackedLoss) -> tuple[float, list[Tensor]]:
        """Returns the loss, and the hidden states from each call of the body."""
        outputs: list[Tensor] = []
        with body.register_forward_hook(lambda _, __, output: outputs.append(output[0].float())):
            return self._measure(loss), outputs

    def _measure(self, loss: PackedLoss) -> float:
        batch = dict(self._batch) if isinstance(self._batch, Mapping) else self._batch  # a loss may pop its labels
        return float(sum(named_sums(self._engine.run(lambda model: loss(model, batch))).values()))

    def _are_close(self, found: float, expected: float, limit: float) -> bool:
        return self._agreed(abs(found - expected) <= limit * abs(expected))

    def _agreed(self, verdict: Any) -> bool:
        return self._check.ranks.broadcast(bool(verdict))
