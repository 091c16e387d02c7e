"""A DeepSpeed config's optimizer and scheduler blocks as a recipe, with DeepSpeed's meaning and defaults."""

from collections.abc import Callable, Mapping
from typing import Any

from truestep.config.deepspeed.keys import SCHEDULERS
from truestep.config.fields import suggestion
from truestep.config.stated import Stated

Origin = Callable[[str], str]
_DEFAULT = "DeepSpeed's default"

_ADAM = ("betas", "eps", "bias_correction", "amsgrad", "adam_w_mode", "torch_adam")
# Each optimizer's default rate, and its parameters beside lr and weight_decay.
_OPTIMIZERS = {
    "adam": (1e-3, _ADAM),
    "adamw": (1e-3, _ADAM),
    "lion": (1e-3, ("betas",)),
    "lamb": (1e-3, ("betas", "eps", "bias_correction", "max_coeff", "min_coeff")),
    "sgd": (1e-3, ("momentum", "dampening", "nesterov")),
    "adagrad": (1e-2, ("eps", "lr_decay", "initial_accumulator_value")),
    "rmsprop": (1e-2, ("eps", "alpha", "momentum", "centered")),
}
_REMOVED_OPTIMIZERS = ("onebitadam", "onebitlamb", "zerooneadam")
_CHOICES_OF_KERNEL = ("fused", "foreach", "set_grad_none", "fp32_optimizer_states")

# The parameter by which a scheduler overrules the optimizer's rate.
_RATES = {
    "WarmupLR": "warmup_max_lr",
    "WarmupDecayLR": "warmup_max_lr",
    "OneCycle": "cycle_max_lr",
    "LRRangeTest": "lr_range_test_min_lr",
}


def state_optimizer_and_schedule(stated: Stated, config: Mapping[str, Any], origin: Origin) -> None:
    """`config` has dotted keys. The schedule goes first, as its rate is the one that DeepSpeed uses."""
    has_rate = "learning_rate" in stated
    if (schedule := _block(stated, config, "scheduler", origin)) is not None:
        _state_schedule(stated, *schedule, origin)
    if (optimizer := _block(stated, config, "optimizer", origin)) is not None:
        kind, params = optimizer
        if not has_rate and "learning_rate" in stated and params.get("lr", "auto") != "auto":
            if params["lr"] != stated["learning_rate"]:
                used = stated.describe("learning_rate")
                stated.notices.append(f"{origin('optimizer.params.lr')} is overruled, as in DeepSpeed: {used}.")
            del params["lr"]
        _state_optimizer(stated, kind, params, origin)


def _block(stated: Stated, config: Mapping[str, Any], name: str, origin: Origin) -> tuple[str, dict[str, Any]] | None:
    kind, params = config.get(f"{name}.type"), config.get(f"{name}.params", {})
    if not isinstance(params, Mapping):
        stated.problems.append(f"{origin(name + '.params')} cannot be {params!r}: it should be a block, in braces.")
    elif kind is not None:
        return str(kind), {key: value for key, value in params.items() if value is not None}
    elif params:
        stated.problems.append(f"{origin(name)} has params but no type. Name one.")
    return None


def _literals(
    stated: Stated, params: Mapping[str, Any], known: tuple[str, ...], kind: str, at: Origin
) -> dict[str, Any]:
    for name in params:
        if name not in known:
            remedy = " Use gradient_clipping." if name == "max_grad_norm" else suggestion(name, known) or " Remove it."
            stated.problems.append(f"{at(name)} is not a parameter of {kind}.{remedy}")
    return {name: value for name, value in params.items() if name in known and value != "auto"}


def _merge(stated: Stated, name: str, arguments: dict[str, Any], at: Origin) -> None:
    """Adds to a setting that is a mapping."""
    given = stated[name] or {}
    for key in given.keys() & arguments.keys():
        if given[key] != arguments[key]:
            stated.conflict(name, f"{arguments[key]} from {at(key)}")
    if arguments:
        stated.replace(name, arguments | given, stated.origins.get(name, at("*")))


def _state_optimizer(stated: Stated, kind: str, params: dict[str, Any], origin: Origin) -> None:
    def at(name: str) -> str:
        return origin(f"optimizer.params.{name}")

    optim = kind.lower()
    if optim in _REMOVED_OPTIMIZERS:
        stated.problems.append(f"{origin('optimizer.type')} is {kind}, which DeepSpeed has removed. Use AdamW.")
        return
    if optim == "muon":
        stated.problems.append(f"{origin('optimizer.type')} is DeepSpeed's own Muon. Drop it, and give --optim muon.")
        return
    if optim not in _OPTIMIZERS:
        stated.problems.append(f"{origin('optimizer.type')} cannot be {kind}: use one of {', '.join(_OPTIMIZERS)}.")
        return
    default_rate, known = _OPTIMIZERS[optim]
    if params.get("max_grad_norm") == 0:
        del params["max_grad_norm"]
    arguments = _literals(stated, params, ("lr", "weight_decay", *known, *_CHOICES_OF_KERNEL), kind, at)
    for name in _CHOICES_OF_KERNEL:
        arguments.pop(name, None)
    is_torch_adam = arguments.pop("torch_adam", False)
    if arguments.pop("adam_w_mode", True) and optim == "adam":
        optim = "adamw"
    if arguments.get("bias_correction") is True:
        del arguments["bias_correction"]
    if (kind.lower(), optim, stated["optim"]) == ("adam", "adamw", "adam"):
        stated.conflict("optim", f"adamw from {origin('optimizer.type')}, where Adam decays as AdamW does")
    else:
        stated.state("optim", optim, origin("optimizer.type"))

    settings = {"lr": "learning_rate", "weight_decay": "weight_decay"}
    if "betas" in known and "eps" in known:
        settings["eps"] = "adam_epsilon"
    for name, setting in settings.items():
        if name in arguments:
            stated.state(setting, arguments.pop(name), at(name))
    betas = arguments.pop("betas", None)
    if isinstance(betas, list | tuple) and len(betas) == 2:
        stated.state("adam_beta1", betas[0], at("betas"))
        stated.state("adam_beta2", betas[1], at("betas"))
    elif betas is not None:
        stated.problems.append(f"{at('betas')} cannot be {betas!r}: it should be two numbers.")

    if "lr" not in params:
        stated.fill("learning_rate", default_rate, _DEFAULT)
    if "weight_decay" not in params and is_torch_adam and optim == "adamw":
        stated.fill("weight_decay", 0.01, _DEFAULT)
    if stated["weight_decay"]:
        arguments["decay_biases_and_norms"] = True
        stated.notices.append(f"{origin('optimizer')} decays biases and norms too, as it does in DeepSpeed.")
    _merge(stated, "optim_args", arguments, at)


def _state_schedule(stated: Stated, kind: str, params: dict[str, Any], origin: Origin) -> None:
    def at(name: str) -> str:
        return origin(f"scheduler.params.{name}")

    if kind not in SCHEDULERS:
        stated.problems.append(f"{origin('scheduler.type')} cannot be {kind}: use one of {', '.join(SCHEDULERS)}.")
        return
    stated.state("lr_scheduler_type", kind, origin("scheduler.type"))
    arguments = _literals(stated, params, SCHEDULERS[kind], kind, at)
    if arguments.pop("last_batch_iteration", -1) != -1:
        stated.problems.append(f"{at('last_batch_iteration')} cannot be used: a resume restores it. Remove it.")
    rate = _RATES.get(kind, "")
    if rate in arguments:
        stated.state("learning_rate", arguments.pop(rate), at(rate))
    elif rate not in params and kind in ("WarmupDecayLR", "LRRangeTest"):
        stated.fill("learning_rate", 1e-3, f"{_DEFAULT} for {rate}")
    if "warmup_num_steps" in arguments:
        steps = arguments.pop("warmup_num_steps")
        stated.state("warmup_steps", steps, at("warmup_num_steps"))
        if stated["warmup_ratio"]:
            stated.conflict("warmup_ratio", f"{steps} from {at('warmup_num_steps')}")
    elif kind.startswith("Warmup") and "warmup_num_steps" not in params and "warmup_ratio" not in stated:
        stated.fill("warmup_steps", 1000, _DEFAULT)
    if "total_num_steps" in arguments and stated["max_steps"] not in (None, arguments["total_num_steps"]):
        stated.conflict("max_steps", f"{arguments['total_num_steps']} from {at('total_num_steps')}")
    _merge(stated, "lr_scheduler_kwargs", arguments, at)
