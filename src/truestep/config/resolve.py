"""Resolves every source of settings, once.

Flags win over a `--config` file, and both over what a launcher exported. A DeepSpeed config's literal values must
agree with all of those. Defaults fill the rest.
"""

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from truestep.config import accelerate
from truestep.config.deepspeed.file import state_deepspeed_config
from truestep.config.fields import local_path, suggestion
from truestep.config.job import DataSettings, Job, ModelSettings, RunSettings, TaskSettings
from truestep.config.layout import Layout
from truestep.config.recipe import Recipe
from truestep.config.stated import Stated

_OFFLOADS = ("offload_optimizer_device", "offload_param_device")
_WELL_KNOWN_BACKENDS = ("auto", "off", "inductor", "eager", "aot_eager", "cudagraphs", "nvfuser")


def resolve_job(stated: Stated, world_size: int | None, config_file: str | None = None) -> Job:
    """`world_size` is the launcher's, if there is one. Origins and notices are left in `stated`."""
    files = tuple(local_path(path) for path in (config_file, stated["deepspeed"]) if isinstance(path, str))
    if (precision := {"bfloat16": "bf16", "float16": "fp16"}.get(stated["dtype"])) and not stated.precisions_off:
        stated.fill("mixed_precision", precision, stated.origins["dtype"])
    resolve_recipe_and_layout(stated, world_size)
    if stated.counts_completions and ("global_batch_size" not in stated or _has_deepspeeds_batch(stated)):
        _count_prompts(stated)
    if stated["max_steps"] is None:
        stated.fill("num_train_epochs", 3, "the default")
    _resolve_evaluation(stated)
    return Job(
        model=stated.build(ModelSettings),
        data=stated.build(DataSettings),
        recipe=stated.build(Recipe),
        layout=stated.build(Layout),
        run=stated.build(RunSettings),
        task_flags=task_flags(stated),
        states_rate="learning_rate" in stated,
        is_trls=stated.is_trls,
        settings_files=files,
    )


def _count_prompts(stated: Stated) -> None:
    completions = stated["global_batch_size"] or stated.build(Layout).implied_batch_size
    group = stated["num_generations"] or 8
    if completions % group:
        stated.problems.append(f"A step's {completions} completions are no multiple of num_generations, {group}.")
    stated.drop("gradient_accumulation_steps")
    stated.replace("global_batch_size", max(completions // group, 1), "the batch sizes over num_generations")


def _has_deepspeeds_batch(stated: Stated) -> bool:
    return stated.origins["global_batch_size"].startswith("train_batch_size")


def task_flags(stated: Stated) -> dict[str, Any]:
    return {name: stated[name] for name, group in stated.homes.items() if issubclass(group, TaskSettings)}


def resolve_for_script(
    recipe: Recipe | None, layout: Layout | None, world_size: int
) -> tuple[Recipe, Layout, list[str]]:
    """The same for the Python API, where a field counts as stated if it is not at its default."""
    stated = Stated((Recipe, Layout))
    for given in filter(None, (recipe, layout)):
        for field in dataclasses.fields(given):
            if (value := getattr(given, field.name)) != field.default:
                stated.state(field.name, value, f"{type(given).__name__}({field.name}=...)")
    resolve_recipe_and_layout(stated, world_size)
    return stated.build(Recipe), stated.build(Layout), stated.notices


def check_backend(backend: str, origin: str) -> list[str]:
    """The problem with that name for a compile backend, if there is one."""
    if backend in _WELL_KNOWN_BACKENDS:
        return []
    import torch  # slow, so only for names that are not well known

    if backend in torch.compiler.list_backends(exclude_tags=()):
        return []
    choices = list(dict.fromkeys([*_WELL_KNOWN_BACKENDS, *torch.compiler.list_backends()]))
    return [f"{origin} cannot be {backend!r}: the choices are {', '.join(choices)}.{suggestion(backend, choices)}"]


def resolve_recipe_and_layout(stated: Stated, world_size: int | None) -> None:
    exported = accelerate.read_exports(os.environ, stated)
    stated.problems += exported.problems
    stated.notices += exported.notices

    def take(names: Iterable[str]) -> None:
        for name in names:
            stated.fill(name, exported[name], exported.origins[name])
            if stated[name] != exported[name]:
                stated.notices.append(
                    f"{stated.describe(name)} wins over {exported[name]} from {exported.origins[name]}."
                )

    if not stated["master_weights"] and stated["mixed_precision"] == "auto" and "bf16" not in stated.precisions_off:
        stated.replace("mixed_precision", "bf16", stated.origins["master_weights"])
    launcher_defaults = [name for name, value in accelerate.DEFAULTS.items() if exported.values.get(name) == value]
    if (launchers := exported.values.get("mixed_precision")) in stated.precisions_off:
        stated.fill("mixed_precision", "no", stated.precisions_off[launchers])
    take(name for name in exported.values if name not in launcher_defaults)
    if stated["deepspeed"] is not None:
        state_deepspeed_config(stated)
    take(launcher_defaults)
    for precision, origin in stated.precisions_off.items():
        stated.fill("mixed_precision", "no", origin)  # as in Trainer, not `auto`
        if stated["mixed_precision"] == precision:
            stated.notices.append(f"{stated.describe('mixed_precision')} wins over false from {origin}.")
    _resolve_processes(stated, world_size)
    _resolve_engine(stated)
    _check_batch(stated)
    _check_nvme(stated)
    stated.problems += check_backend(stated["compile"], stated.origins.get("compile", ""))


def _resolve_processes(stated: Stated, world_size: int | None) -> None:
    if world_size is None:
        stated.fill("num_processes", 1, "the default")
    elif stated["num_processes"] in (None, world_size):
        stated.replace("num_processes", world_size, "the launcher")
    else:
        stated.problems.append(
            f"{stated.describe('num_processes')} contradicts the {world_size} that were started. "
            f"Drop it, or start them with `truestep launch --num_processes {stated['num_processes']}`."
        )


def _resolve_engine(stated: Stated) -> None:
    optimizer_device, param_device = (stated[name] for name in _OFFLOADS)
    needs_stage_3 = stated["shard_size"] or param_device != "none" or optimizer_device == "nvme"
    reasons = [name for name in ("deepspeed", "zero_stage", *_OFFLOADS) if stated[name] not in (None, "none")]
    if stated["engine"] == "auto" and reasons:
        stated.replace("engine", "deepspeed", stated.origins[reasons[0]])
    elif stated["engine"] == "auto" and stated["shard_size"]:
        stated.replace("engine", "fsdp", stated.origins["shard_size"])
    elif stated["engine"] == "auto":
        stated.replace("engine", "torch", "the default")
    if stated["engine"] == "deepspeed" and stated["zero_stage"] is None:
        stated.replace("zero_stage", 3 if needs_stage_3 else 2, "the default")


def _check_batch(stated: Stated) -> None:
    """Beside a global batch, one other number is only a limit; but a DeepSpeed config keeps its meaning."""
    parts = [name for name in ("per_device_train_batch_size", "gradient_accumulation_steps") if stated[name]]
    total = stated["global_batch_size"]
    if total is None or not parts:
        return
    product = max(stated["num_processes"] // stated["sequence_parallel_size"], 1)
    for name in parts:
        product *= stated[name]
    if total != product if len(parts) == 2 else _has_deepspeeds_batch(stated) and total % product:
        factors = " x ".join(f"({stated.describe(name)})" for name in (*parts, "num_processes"))
        factors += f" / ({stated.describe('sequence_parallel_size')})" * (stated["sequence_parallel_size"] > 1)
        stated.problems.append(
            f"The batch sizes do not multiply out: {stated.describe('global_batch_size')}, but {factors} = {product}. "
            "Give the global batch alone, or make them agree."
        )


def _check_nvme(stated: Stated) -> None:
    if "nvme" not in (stated[name] for name in _OFFLOADS):
        if stated["nvme_path"] is not None:
            stated.notices.append(f"{stated.origins['nvme_path']} is ignored: nothing is offloaded to nvme.")
            stated.drop("nvme_path")
    elif stated["nvme_path"] is None:
        stated.problems.append("Offload to nvme needs --nvme_path, a folder on that drive.")
    elif not Path(stated["nvme_path"]).absolute().parent.is_dir():
        stated.problems.append(
            f"NVMe offload needs a drive that this machine lacks: {stated.describe('nvme_path')} is on no mounted "
            "folder. Name a folder that exists."
        )


def _resolve_evaluation(stated: Stated) -> None:
    if stated["early_stopping_patience"]:
        origin = stated.origins["early_stopping_patience"]
        stated.fill("load_best_model_at_end", True, origin)
        stated.fill("save_total_limit", 2, origin)  # or every record on the way would stay on the disk
        if "eval_steps" not in stated and "save_steps" not in stated:
            stated.fill("eval_strategy", "epoch", origin)
        elif "eval_steps" not in stated and "eval_strategy" not in stated:
            stated.fill("eval_steps", stated["save_steps"], origin)
        if stated["eval_strategy"] == "no":
            stated.problems.append(f"{origin} needs evaluations, and {stated.describe('eval_strategy')}. Drop one.")
    if not stated["push_to_hub"]:
        unused = [stated.origins[name] for name in ("hub_model_id", "hub_private_repo") if stated[name]]
        stated.notices += [f"{origin} is unused without --push_to_hub." for origin in unused]
    for steps, strategy in (("eval_steps", "eval_strategy"), ("save_steps", "save_strategy")):
        if steps in stated and stated[strategy] in ("no", "epoch", "best"):
            stated.notices.append(f"{stated.origins[steps]} is unused: {stated.describe(strategy)}.")
            stated.drop(steps)
    if stated["do_eval"] and "do_train" not in stated:
        # In Hugging Face's scripts, --do_eval alone only evaluates.
        if any(stated[name] for name in ("train_file", "dataset_name", "datasets", "task_name")):
            stated.notices.append("This run trains, then evaluates. To evaluate only, add --do_train false.")
        else:
            stated.state("do_train", False, f"{stated.origins['do_eval']} without training data")
