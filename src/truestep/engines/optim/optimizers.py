"""The recipe's optimizer."""

import inspect
import re
from typing import Any

from torch import nn, optim

from truestep.config.fields import suggestion
from truestep.config.recipe import OPTIMIZER_FIELDS, Recipe
from truestep.engines.optim.adamw_8bit import AdamW8bit
from truestep.engines.optim.muon import MuonWithAdamW, split_for_muon
from truestep.engines.optim.update_rules import Adafactor, Lamb, Lion, UncorrectedAdam
from truestep.errors import UsageError

_CLASSES: dict[str, Any] = {
    "adamw": optim.AdamW,
    "adamw_8bit": AdamW8bit,
    "adam": optim.Adam,
    "sgd": optim.SGD,
    "adagrad": optim.Adagrad,
    "rmsprop": optim.RMSprop,
    "lion": Lion,
    "adafactor": Adafactor,
    "lamb": Lamb,
    "muon": MuonWithAdamW,
}
_UNDECAYED_NAME = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)")  # as in Hugging Face Trainer
_NORM_CLASS = re.compile(r"Norm(\dd)?(Gated)?$")


def fields_read_by(name: str) -> set[str]:
    """Those of the recipe's settings that have an effect on this optimizer."""
    accepted = inspect.signature(_CLASSES[name]).parameters
    unread = {"adam_beta1", "adam_beta2", "adam_epsilon"}
    if "betas" in accepted:
        unread = set() if "eps" in accepted else {"adam_epsilon"}
    return set(OPTIMIZER_FIELDS) - unread


def build_optimizer(model: nn.Module, recipe: Recipe) -> optim.Optimizer:
    extra = dict(recipe.optim_args or {})
    groups = _parameter_groups(model, recipe.weight_decay, extra.pop("decay_biases_and_norms", False))
    optimizer_class = _CLASSES[recipe.optim]
    if optimizer_class in (optim.AdamW, optim.Adam) and not extra.pop("bias_correction", True):
        optimizer_class = UncorrectedAdam
    if optimizer_class is MuonWithAdamW:
        groups = split_for_muon(model, groups)
    accepted = inspect.signature(optimizer_class).parameters
    arguments: dict[str, Any] = {"lr": recipe.learning_rate, "weight_decay": recipe.weight_decay}
    if "betas" in accepted:
        arguments["betas"] = (recipe.adam_beta1, recipe.adam_beta2)
        if "eps" in accepted:
            arguments["eps"] = recipe.adam_epsilon
    if optimizer_class is UncorrectedAdam:
        arguments["decoupled"] = recipe.optim == "adamw"
    free = [name for name in accepted if name not in ("params", *arguments)]
    for name in extra.keys() - free:
        problem = "has a flag of its own" if name in arguments else f"is no argument of {recipe.optim}"
        raise UsageError(
            f"--optim_args: {name} {problem}.{suggestion(name, free)} It takes: {', '.join(free) or 'none'}."
        )
    if optimizer_class in (optim.AdamW, optim.Adam, optim.SGD) and not extra.get("foreach"):
        arguments["fused"] = True
    try:
        return optimizer_class(groups, **arguments | extra)
    except (ValueError, TypeError) as error:
        raise UsageError(f"--optim {recipe.optim} cannot take these settings: {error}.") from None


def _parameter_groups(model: nn.Module, weight_decay: float, decay_all: bool) -> list[dict[str, Any]]:
    # By type and name, never by shape: a ZeRO-3 parameter is empty between uses.
    in_norms = {
        id(parameter)
        for module in model.modules()
        if any(_NORM_CLASS.search(base.__name__) for base in type(module).__mro__)
        for parameter in module.parameters(recurse=False)
    }
    by_decay: dict[float, list[nn.Parameter]] = {weight_decay: [], 0.0: []}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            is_spared = not decay_all and (id(parameter) in in_norms or _UNDECAYED_NAME.search(name.lower()))
            by_decay[0.0 if is_spared else weight_decay].append(parameter)
    if not any(by_decay.values()):
        raise UsageError("The model has no trainable parameter. Set requires_grad on those that should learn.")
    return [{"params": members, "weight_decay": decay} for decay, members in by_decay.items() if members]
