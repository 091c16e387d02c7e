"""Every use of the private names of transformers' Trainer and its arguments."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from torch import nn
from transformers.integrations import deepspeed as integration
from transformers.utils.hub import hf_api

from truestep.loop.record.own_files import RECORD, RESULTS, read_record
from truestep.patching import patched

# The Trainer's private methods that truestep calls, itself or through a public method.
CALLED = (
    "_get_num_items_in_batch _pad_tensors_to_max_len _prepare_input _prepare_inputs _remove_unused_columns _save "
    "_get_train_sampler _set_signature_columns_if_needed _validate_args"
)


class TrainerInternals(transformers.Trainer):
    """Holds truestep's overrides of the private methods of transformers' Trainer."""

    def _move_model_to_device(self, model: nn.Module, device: Any) -> None:
        if not self.session.is_sharded:
            super()._move_model_to_device(model, device)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """The config names the type of the weights that are saved, which may not be that of the master weights."""
        saved = next((each.dtype for each in (state_dict or {}).values() if each.is_floating_point()), None)
        has_type = saved and isinstance(self.model, transformers.PreTrainedModel)
        with patched(type(self.model), "dtype", saved) if has_type else contextlib.nullcontext():
            super()._save(output_dir, state_dict=state_dict)

    def _prepare_input(self, data: Any) -> Any:
        with patched(self, "is_deepspeed_enabled", False):  # inputs are not cast, as every engine runs under autocast
            return super()._prepare_input(data)


def set_up_trial(trainer: Any, trial: Any) -> str:
    """Gives the arguments a hyperparameter search's values, if `trial` is one of its. Returns the folder for it."""
    with patched(trainer, "is_deepspeed_enabled", False):
        trainer._hp_search_setup(trial)
    return trainer._get_output_dir(trial)


def trial_of(trainer: Any) -> Any:
    return getattr(trainer, "_trial", None)


def report_to_search(trainer: Any, metrics: dict[str, Any]) -> None:
    trainer._report_to_hp_search(trial_of(trainer), trainer.state.global_step, metrics)


def count_items(trainer: Any, batches: list[Any]) -> Any:
    """Counts the `num_items_in_batch` that a loss gets for these batches."""
    return trainer._get_num_items_in_batch(batches, trainer.args.device)


def prepare_inputs(trainer: Any, batch: Any) -> Any:
    """Returns a copy of the batch on the device, so that a loss may pop its labels."""
    return trainer._prepare_inputs(batch)


def forget_renamings(model: nn.Module) -> None:
    """Loading into ZeRO-3 notes every renaming as used, and BERT's norms would be saved as gamma and beta."""
    vars(model).pop("_weight_conversions", None)


def save_model(trainer: Any, folder: str, state: dict[str, Any] | None) -> None:
    trainer._save(folder, state_dict=state)


def saves_its_own_way(trainer: Any) -> bool:
    methods = (trainer.save_model, trainer._save)
    return not all(method.__module__.startswith(("truestep.", "transformers.")) for method in methods)


def save_for_checkpoint(trainer: Any, checkpoint: Path) -> None:
    trainer.save_model(str(checkpoint), _internal_call=True)


def push_checkpoint(trainer: Any, checkpoint: Path) -> None:
    with uploading_no_records(trainer):
        trainer._push_from_checkpoint(str(checkpoint))


def uploading_no_records(trainer: Any) -> contextlib.AbstractContextManager[None]:
    """transformers uploads nearly all of output_dir, where truestep's own files name local paths."""
    api, record = hf_api(), read_record(Path(trainer.args.output_dir))
    own = [name for name in (RECORD, *record.get("files", ())) if record and name not in RESULTS]

    def upload_folder(*, ignore_patterns: Any = (), **options: Any) -> Any:
        patterns = [*ignore_patterns, *own, "set-aside-*", ".*.partial*"]
        return type(api).upload_folder(api, ignore_patterns=patterns, **options)

    return patched(api, "upload_folder", upload_folder)


def finish_push(trainer: Any) -> None:
    trainer._finish_current_push()


def memory_tracker(trainer: Any) -> Any:
    """Returns the tracker for the caller to use directly, as it tells the stage by its caller's name."""
    return trainer._memory_tracker


def note_start(trainer: Any) -> None:
    """Notes the tokens seen before this call of `train`, which transformers' `log` reads."""
    trainer._initial_num_input_tokens_seen = trainer.state.num_input_tokens_seen


def forget_own_scheduler(trainer: Any) -> None:
    """Drops the last call's scheduler. Each call of `train` makes its own, unless the script gave one."""
    if trainer._created_lr_scheduler:
        trainer.lr_scheduler, trainer._created_lr_scheduler = None, False


def note_own_scheduler(trainer: Any) -> None:
    trainer._created_lr_scheduler = True


@contextlib.contextmanager
def uncounted(trainer: Any) -> Iterator[None]:
    """TRL's losses add to the next log's metrics at each call."""
    is_trls = any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__)
    names = vars(trainer).keys() & ("_metrics", "_total_train_tokens") if is_trls else ()
    kept = {name: copy.deepcopy(getattr(trainer, name)) for name in names}
    try:
        yield
    finally:
        vars(trainer).update(kept)


def find_device_again(args: Any) -> None:
    vars(args).pop("_setup_devices", None)
    _ = args.device


def gpus_of_one_process(args: Any) -> int:
    """Returns the GPUs that transformers would spread a batch over, and leaves it one. The next Trainer sees both."""
    gpus = vars(args).setdefault("_gpus_at_first", max(args.n_gpu, 1))
    args._n_gpu = min(args.n_gpu, 1)
    return gpus


def building_whole_models() -> contextlib.AbstractContextManager[None]:
    """Arguments that ask for ZeRO-3 have transformers build every model in shards, for which all ranks must meet."""
    return patched(integration, "_hf_deepspeed_config_weak_ref", None)


@functools.cache
def leave_global_batch_to_deepspeed() -> None:
    """On CPU ranks transformers and DeepSpeed count the ranks differently, and so fail to load a model into shards.

    Only transformers' own copy of the config loses the key, from now on and in any arguments that are already made.
    """
    fill = integration.HfTrainerDeepSpeedConfig.trainer_config_process

    @functools.wraps(fill)
    def without_global_batch(self: Any, *args: Any, **kwargs: Any) -> None:
        fill(self, *args, **kwargs)
        _drop_global_batch(self.config)

    integration.HfTrainerDeepSpeedConfig.trainer_config_process = without_global_batch
    _drop_global_batch(integration.deepspeed_config() or {})


def _drop_global_batch(config: dict[str, Any]) -> None:
    if config.pop("train_batch_size", None):
        config.setdefault("train_micro_batch_size_per_gpu", 1)  # DeepSpeed needs one of the two
