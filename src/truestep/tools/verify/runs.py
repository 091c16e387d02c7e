"""The short runs that `verify` compares, as a rank takes them. Each leaves a run's folder under the plan's root."""

import contextlib
import dataclasses
import importlib
import itertools
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from truestep.api import open_context
from truestep.config.layout import NO_ZERO, SHORT_ROWS
from truestep.config.units import Batch
from truestep.data.batching.window import UNNAMED
from truestep.engines.base import evaluating
from truestep.engines.internals import Dropout
from truestep.engines.losses import named_sums, share_of_mean
from truestep.engines.memory import free_host_memory
from truestep.errors import UsageError
from truestep.loop.context import Context, state_of
from truestep.loop.steps.examples import is_stream
from truestep.loop.steps.planned import PlannedSteps
from truestep.loop.trainer import Trainer
from truestep.loop.trial import Trial
from truestep.patching import patched
from truestep.tools.verify.plain import ReferenceEngine
from truestep.tools.verify.plan import DROPOUT_OFF, PLAIN, STEPS, STOP, Plan

_EVALUATED, _EVALUATED_PROMPTS = 16, 2
_BYTES_TO_TRAIN_A_PARAMETER = 12  # its gradient and Adam's two moments


def requested(plan: Plan) -> str:
    """The run on the user's layout, and the same resumed half-way. Returns the precision that they had."""
    train(plan, "requested")
    return train(plan, "resumed", resumes=True)


def reference_and_move(plan: Plan) -> dict[str, Any]:
    """The runs that take one process: the reference, and the resume on another layout."""
    findings = _reference(plan)
    is_plain = (plan.job.layout.engine, plan.job.layout.num_processes) == ("torch", 1)
    cut = {"gradient_accumulation_steps": 3} if is_plain and plan.trial is None else {}
    train(
        plan.on(**NO_ZERO, **SHORT_ROWS, **cut, engine="torch", num_processes=1, compile="off"), "moved", resumes=True
    )
    return findings


def train(plan: Plan, name: str, *, resumes: bool = False) -> str:
    with _opened(plan, name) as context:
        stored = plan.root / "requested" / f"checkpoint-{STOP}" if resumes else None
        _fit(_build(plan, context), context, checkpoint_period=Batch([STOP]), latest_checkpoint=stored)
        return (
            "tf32" if context.layout.mixed_precision == "no" and context.layout.tf32 else context.layout.mixed_precision
        )


def _reference(plan: Plan) -> dict[str, Any]:
    plan = plan.on(**PLAIN, **plan.reference_micro_batches)
    with _opened(plan, "reference") as context:
        state_of(context).engine_class = ReferenceEngine
        trial = _build(plan, context)
        engines: dict[str, Any] = state_of(context).trained_engines
        _check_room(context, sum(parameter.numel() for engine in engines.values() for parameter in engine.trained))
        for name, engine in engines.items():
            start = {key: value.detach().cpu().contiguous() for key, value in engine.parameters.items()}
            save_file(start, plan.root / f"start-{name}.safetensors")
        if plan.trial is None:
            findings = _reference_task(plan, trial, context)
        else:
            findings = {"eval_loss": _fit(trial, context).get("eval_loss")}
            for index, (name, engine) in enumerate(engines.items()):
                folder = plan.root / "requested" / (f"model-{name}" if index else "")
                engine.model.load_state_dict(load_file(folder / "model.safetensors"), strict=False)
            findings["reloaded_loss"] = (
                Trainer(trial, context).evaluate().get("eval_loss") if findings["eval_loss"] else None
            )
        return findings | {"gradients": {name: dict(engine.largest_gradients) for name, engine in engines.items()}}


def _reference_task(plan: Plan, trial: Any, context: Context) -> dict[str, Any]:
    from truestep.inference.loading import ModelSource

    examples = trial.eval_data()
    trial.path.switch("own", packed=False)
    if trial.path.vision:  # the reference's batches are single examples, which share no image
        trial.path.vision.share = lambda *_, **__: None
    trial.eval_data, trial.collate = lambda: None, lambda alone: _Alone(alone[0])
    trial.loss = lambda model, batch: trial.own_loss(model, batch.example)
    trial.train_step = lambda window: Trial.train_step(trial, window)  # without the metrics of the task's own loss
    if _draws(trial):
        trial.replay.make_plain()
    _fit(trial, context)
    findings, (_, planner) = (
        {},
        PlannedSteps(trial, state_of(context), trial.step_options()).evaluation_stages(examples),
    )
    with patched(state_of(context), "is_evaluating", True), evaluating([trial.engine.model]):
        examples = trial.prepare(examples)
    if _draws(trial):
        trial.replay.score_tokens()
        findings["other_rollouts"] = trial.replay.share_differing
    folder = str(plan.root / "requested")
    exported = ModelSource(folder, folder, plan.job.model.trust_remote_code, context.notice)
    reloaded = exported.model(torch.float32, context.device, trial.model_kind)

    @torch.no_grad()
    def mean_loss(model: Any) -> float:
        results = [trial.own_loss(model.eval(), example) for example in examples]
        if isinstance(results[0], Mapping) and UNNAMED not in results[0]:  # rows, for a loss of all examples at once
            rows = {name: torch.cat([own[name] for own in results]) for name in results[0]}
            return float(trial.window_loss(model, rows))
        terms, weights = Counter[str](), Counter[str]()
        for result, example in zip(results, examples, strict=True):
            terms.update({name: float(term) for name, term in named_sums(result).items()})
            weights.update(planner.weigh(example))
        return sum(term * share_of_mean(name, weights) for name, term in terms.items())

    findings["eval_loss"] = mean_loss(trial.engine.model)
    return findings | {"reloaded_loss": mean_loss(reloaded.to(context.device))}


@dataclasses.dataclass
class _Alone:
    example: Any


@contextlib.contextmanager
def _opened(plan: Plan, name: str) -> Iterator[Context]:
    job = plan.job
    with open_context(
        job.recipe, job.layout, plan.root / name, overwrite=True, report_to=(), notices=(), stream=None
    ) as context:
        yield context


def _fit(trial: Trial, context: Context, **options: Any) -> dict[str, Any]:
    return Trainer(trial, context).fit(Batch(STEPS), checkpoint_policy="none", **options)


def _build(plan: Plan, context: Context) -> Any:
    trial: Any
    if plan.trial is None:
        from truestep.jobs.run import build_trial

        trial = build_trial(plan.job, context)
    else:
        trial = _import_trial(plan.trial)(context)
        if not isinstance(trial, Trial):
            raise UsageError(f"{plan.trial} gives {type(trial).__name__}. Only a Trial takes the same step everywhere.")
    # The reference follows the requested layout, whose attention may be the one that keeps its own masks.
    keeps_dropout = plan.trial is None and trial.path.masks.belong_to_examples and not plan.without_dropout
    switched = [not keeps_dropout and _switch_dropout_off(each.model) for each in state_of(context).engines.values()]
    state_of(context).description[DROPOUT_OFF] = any(switched)
    data = trial.eval_data()
    if data is None and type(trial).loss is not Trial.loss:
        data = trial.train_data()
    if data is not None:
        first = iter(data) if is_stream(data) else map(data.__getitem__, range(len(data)))
        examples = list(itertools.islice(first, _EVALUATED_PROMPTS if _draws(trial) else _EVALUATED))
        trial.eval_data = lambda: examples
    if _draws(trial):
        from truestep.tools.verify.rollouts import Replay

        trial.replay = Replay(trial, plan.root, records=context.output_dir.name == "requested")
    return trial


def _draws(trial: Any) -> bool:
    """Whether this is a task that trains on its own rollouts. Asking its class would import transformers."""
    return hasattr(trial, "annotate_with_frozen")


def _import_trial(name: str) -> Any:
    place, _, attribute = name.rpartition(":")
    folder, module = (Path(place).parent, Path(place).stem) if place.endswith(".py") else (Path(), place)
    sys.path.insert(0, str(folder.resolve()))
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"Cannot load --trial {name}: {error}. Give FILE.py:NAME or MODULE:NAME.") from None


def _switch_dropout_off(model: torch.nn.Module) -> bool:
    """Returns whether any dropout was on."""
    was_on = False
    for module in model.modules():
        for owner in (module, getattr(module, "config", module)):
            for name, value in getattr(owner, "__dict__", {}).items():
                if ("drop" in name and isinstance(value, float)) or (name == "p" and isinstance(owner, Dropout)):
                    was_on |= value > 0 and module.training
                    setattr(owner, name, 0.0)
    return was_on


def _check_room(context: Context, parameters: int) -> None:
    on_gpu = context.device.type == "cuda"
    free = torch.cuda.mem_get_info()[0] if on_gpu else free_host_memory()
    if (needed := parameters * _BYTES_TO_TRAIN_A_PARAMETER) > free:
        raise UsageError(
            f"The reference does not fit in memory: one process needs {needed / 1e9:.1f} GB more, and "
            f"{free / 1e9:.1f} GB is free. Verify a smaller model of the same family, or use --lora_r."
        )
