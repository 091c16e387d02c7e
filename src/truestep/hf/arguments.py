"""What each field of transformers' TrainingArguments means here: a setting, a harmless one, or a refused one."""

import dataclasses
import re
import typing
from typing import Any

import transformers

from truestep.config.accelerate import state_parallelism
from truestep.config.hugging_face import OPTIMIZERS
from truestep.config.layout import Layout
from truestep.config.recipe import Optimizer, Recipe, Schedule
from truestep.config.resolve import resolve_recipe_and_layout
from truestep.config.stated import Stated

# Each is truestep's setting of the same name.
SETTINGS = (
    "adam_beta1 adam_beta2 adam_epsilon dataloader_num_workers ddp_timeout deepspeed gradient_accumulation_steps "
    "label_smoothing_factor learning_rate lr_scheduler_kwargs neftune_noise_alpha per_device_train_batch_size seed "
    "tf32 weight_decay"
)
# Read by this package, by the parts of transformers' Trainer that it inherits, by callbacks, or by the script.
HONOURED = (
    "activation_checkpointing batch_eval_metrics bf16 data_seed dataloader_drop_last ddp_backend disable_tqdm do_eval "
    "do_predict do_train eval_delay eval_do_concat_batches eval_on_start eval_steps eval_strategy fp16 fsdp "
    "fsdp_config full_determinism generation_config generation_max_length generation_num_beams gradient_checkpointing "
    "greater_is_better hub_always_push hub_model_id hub_private_repo hub_revision hub_strategy hub_token "
    "include_for_metrics include_num_input_tokens_seen label_names load_best_model_at_end local_rank log_level "
    "log_level_replica log_on_each_node logging_first_step logging_nan_inf_filter logging_steps logging_strategy "
    "lr_scheduler_type max_grad_norm max_steps metric_for_best_model num_train_epochs optim optim_args "
    "optim_target_modules output_dir per_device_eval_batch_size predict_with_generate prediction_loss_only project "
    "push_to_hub remove_unused_columns report_to resume_from_checkpoint run_name save_steps save_strategy "
    "save_total_limit skip_memory_metrics torch_compile torch_compile_backend torch_compile_mode trackio_bucket_id "
    "trackio_space_id trackio_static_space_id train_sampling_strategy use_cache use_cpu warmup_steps "
    "accelerator_config parallelism_config"
)
# These cannot change the result, so they are ignored with a notice.
HARMLESS = {
    "truestep does that by itself": (
        "auto_find_batch_size average_tokens_across_devices ddp_find_unused_parameters enable_jit_checkpoint "
        "eval_accumulation_steps eval_use_gather_object restore_callback_states_from_checkpoint"
    ),
    "examples are sorted by length inside each step": "length_column_name sortish_sampler",
    "it tunes a part of transformers' Trainer that truestep does not have": (
        "activation_checkpointing_kwargs dataloader_in_order dataloader_multiprocessing_context "
        "dataloader_persistent_workers dataloader_pin_memory dataloader_prefetch_factor ddp_broadcast_buffers "
        "ddp_bucket_cap_mb ddp_static_graph gradient_checkpointing_kwargs liger_kernel_config "
        "torch_empty_cache_steps use_liger_kernel"
    ),
    "evaluation has the precision of training": "bf16_full_eval fp16_full_eval",
    "a checkpoint always holds all that a resume needs": "save_only_model",
}
REFUSED = {
    "debug": "Drop it.",
    "ignore_data_skip": "A resume goes on where the data was left, and a map-style data set needs no time for that.",
    "save_on_each_node": "Several hosts need a shared filesystem.",
}
_ACCELERATOR_KEYS = {"split_batches": False, "use_seedable_sampler": True, "gradient_accumulation_kwargs": None}
_REFUSED_OPTIMIZERS = re.compile(r"lomo|layerwise|schedule_free")  # they step in the backward pass, or have modes
_WHY_HARMLESS = {name: why for why, names in HARMLESS.items() for name in names.split()}


@dataclasses.dataclass(frozen=True)
class Resolved:
    recipe: Recipe
    layout: Layout
    notices: list[str]
    # Each is true if a DeepSpeed config has a block for that part, which the recipe then builds, and not transformers.
    has_recipe_optimizer: bool
    has_recipe_schedule: bool


def resolve(args: Any, ranks: int, *, gpus: int = 1, precision: str = "no", **own: Any) -> Resolved:
    """Translates the arguments, and the settings that are the trainer's `own`.

    transformers would give one process `gpus` GPUs. `precision` is only a default.
    """
    stated, changed = Stated((Recipe, Layout)), _changed_fields(args)
    _screen(args, changed, stated)
    for name in changed.keys() & SETTINGS.split():
        stated.state(name, changed[name], _origin(name))
    _state_others(args, changed, stated)
    for name, value in own.items():
        if value != getattr(Layout, name):
            stated.state(name, value, f"Trainer({name}=...)")
    if gpus > 1:
        stated.replace("gradient_accumulation_steps", args.gradient_accumulation_steps * gpus, "the GPUs' number")
        stated.notices.append(
            f"One of {gpus} GPUs is used, with the same global batch. For all, start the script with "
            f"`truestep launch --num_processes {gpus}`."
        )
    resolve_recipe_and_layout(stated, ranks)
    from_deepspeed = [name in stated for name in ("optim", "lr_scheduler_type")]
    optim, schedule = _text(args.optim), _text(args.lr_scheduler_type)
    for name, value, kinds in (
        ("optim", OPTIMIZERS.get(optim, optim), Optimizer),
        ("lr_scheduler_type", schedule, Schedule),
    ):
        if name in stated and name in changed and stated[name] != value:
            stated.notices.append(f"{stated.describe(name)} wins over {_origin(name)}.")
        elif value in typing.get_args(kinds) and value != "adamw_8bit":  # which is transformers' own here
            stated.fill(name, value, _origin(name))
    stated.fill("per_device_train_batch_size", args.per_device_train_batch_size, "the default")
    stated.fill("mixed_precision", precision, "the default")
    if args.use_cpu and stated["engine"] == "deepspeed" and transformers.utils.is_torch_cuda_available():
        stated.problems.append('DeepSpeed takes the GPUs in spite of use_cpu. Hide them with CUDA_VISIBLE_DEVICES="".')
    return Resolved(stated.build(Recipe), stated.build(Layout), stated.notices, *from_deepspeed)


def _changed_fields(args: Any) -> dict[str, Any]:
    """Returns transformers' own fields that differ from their defaults. A subclass's fields are left to the script."""
    changed = {}
    for field in dataclasses.fields(transformers.Seq2SeqTrainingArguments):
        value = getattr(args, field.name, field.default)
        is_empty = not value and (field.default is dataclasses.MISSING or not field.default)
        if value != field.default and not (is_empty and field.name != "tf32"):
            changed[field.name] = value
    return changed


def _screen(args: Any, changed: dict[str, Any], stated: Stated) -> None:
    for name in changed:
        if name in _WHY_HARMLESS and not (name == "dataloader_pin_memory" and args.use_cpu):
            stated.notices.append(f"{_origin(name)} is ignored: {_WHY_HARMLESS[name]}.")
        elif name not in (*SETTINGS.split(), *HONOURED.split(), *_WHY_HARMLESS):
            stated.problems.append(f"{_origin(name)} is not supported. {REFUSED.get(name, 'Drop it.')}")
    for key, usual in _ACCELERATOR_KEYS.items():
        if getattr(args.accelerator_config, key) not in (usual, {}):
            stated.problems.append(f"{key} in {_origin('accelerator_config')} is not supported. Drop it.")
    if _REFUSED_OPTIMIZERS.search(_text(args.optim)):
        stated.problems.append(f"{_origin('optim')} cannot be {_text(args.optim)}, which takes no ordinary step.")
    if _text(args.lr_scheduler_type) == "greedy":
        stated.problems.append(f"{_origin('lr_scheduler_type')} cannot be greedy. Use reduce_lr_on_plateau.")
    if args.train_sampling_strategy not in ("random", "sequential"):
        stated.notices.append(
            f"{_origin('train_sampling_strategy')} is taken as random: examples are sorted by length inside each step."
        )


def _state_others(args: Any, changed: dict[str, Any], stated: Stated) -> None:
    def state(setting: str, value: Any, name: str) -> None:
        stated.state(setting, value, _origin(name))

    if args.max_steps > 0:
        state("max_steps", args.max_steps, "max_steps")
    else:
        state("num_train_epochs", args.num_train_epochs, "num_train_epochs")
    if "max_grad_norm" in changed:
        state("max_grad_norm", max(args.max_grad_norm or 0, 0), "max_grad_norm")
    if args.warmup_steps >= 1:
        state("warmup_steps", int(args.warmup_steps), "warmup_steps")
    elif args.warmup_steps:
        state("warmup_ratio", args.warmup_steps, "warmup_steps")
    if args.train_sampling_strategy == "sequential":
        state("shuffle", False, "train_sampling_strategy")
    for precision in changed.keys() & {"bf16", "fp16"}:
        state("mixed_precision", precision, precision)
    for name in changed.keys() & {"activation_checkpointing", "gradient_checkpointing"}:
        state("gradient_checkpointing", True, name)
    if args.torch_compile:
        state("compile", args.torch_compile_backend or "inductor", "torch_compile")
        state("compile_mode", args.torch_compile_mode or "default", "torch_compile_mode")
    if args.fsdp:
        state("engine", "fsdp", "fsdp")
        _state_fsdp_config(args.fsdp_config or {}, stated)
    if config := args.parallelism_config:
        state_parallelism(vars(config), stated, _origin("parallelism_config"))


def _state_fsdp_config(config: dict[str, Any], stated: Stated) -> None:
    origin = _origin("fsdp_config")
    given = [key for key, value in config.items() if value and str(value).lower() != "false"]
    for key in given:
        if key == "activation_checkpointing":
            stated.state("gradient_checkpointing", True, origin)
        elif key in ("cpu_offload", "offload_params") or key.startswith("xla"):
            stated.problems.append(f"{key} in {origin} is not supported. To offload, give `deepspeed` a ZeRO-3 config.")
        else:
            stated.notices.append(f"{key} in {origin} is ignored: FSDP2 fully shards each block.")


def _origin(name: str) -> str:
    return f"TrainingArguments({name}=...)"


def _text(choice: Any) -> str:
    return getattr(choice, "value", choice)
