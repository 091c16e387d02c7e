"""The rest of a `truestep train` job: the model, the data, and the run's bookkeeping."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Required, Self

import pydantic
from typing_extensions import TypedDict, override

from truestep.config.as_json import as_json
from truestep.config.fields import (
    Count,
    Fraction,
    LocalPath,
    Natural,
    NonNegative,
    Percentage,
    Positive,
    Settings,
    Steps,
    setting,
)
from truestep.config.files import load_yaml
from truestep.config.layout import Layout
from truestep.config.recipe import Recipe
from truestep.config.units import Batch, Epoch, ShareOfRun, TrainUnit
from truestep.config.urls import shown
from truestep.errors import UsageError

FileFormat = Literal["csv", "tsv", "json", "jsonl", "parquet", "xlsx", "text", "conll"]
Strategy = Literal["no", "steps", "epoch"]
NO_EVALUATION_DATA = (
    "Evaluation is asked for, but there is no evaluation data. Give --validation_file or --validation_split_percentage."
)


@dataclass(frozen=True, kw_only=True)
class HubSettings(Settings):
    """The Hugging Face Hub. None of this is kept with a run."""

    token: str | None = setting(None, "An access token. Default: HF_TOKEN, or that of `hf auth login`.")
    cache_dir: LocalPath | None = setting(None, "Where downloads are kept. Default: under HF_HOME.")

    def export(self) -> None:
        """Before the Hub's client is imported, here or in a rank."""
        variables = {"HF_TOKEN": self.token, "HF_HUB_CACHE": self.cache_dir, "HF_DATASETS_CACHE": self.cache_dir}
        os.environ.update({name: value for name, value in variables.items() if value})


@dataclass(frozen=True, kw_only=True)
class TokenizerSettings(Settings):
    """The model, for its tokenizer."""

    model_name_or_path: LocalPath | None = setting(
        None, "A Hugging Face model's name, or a model's or adapter's folder."
    )
    model_revision: str | None = setting(None, "A branch, tag or commit of the model on the Hub. Default: main.")
    trust_remote_code: bool = setting(False, "Allow the model's repository to run its own code.")
    tokenizer_name: LocalPath | None = setting(None, "Take the tokenizer from this model or folder.")
    chat_template: LocalPath | None = setting(None, "A Jinja file or text, or a model whose chat template to take.")


@dataclass(frozen=True, kw_only=True)
class ModelSettings(TokenizerSettings):
    """The model to fine-tune."""

    dtype: Literal["auto", "float32", "bfloat16", "float16"] = setting(
        "float32", "The final model's type; auto is the base model's. A 16-bit one is also the default precision."
    )
    lora_r: Natural = setting(0, "Train LoRA adapters of this rank. 0 trains the whole model.")
    lora_alpha: Positive | None = setting(None, "LoRA's scale. Default: twice the rank.")
    lora_dropout: Fraction = setting(0.0, "Dropout on the adapters' input.")
    lora_target_modules: tuple[str, ...] = setting((), "The modules to adapt. Default: all linear layers but the head.")
    lora_modules_to_save: tuple[str, ...] = setting((), "Modules to train whole beside the adapters.")
    use_rslora: bool = setting(False, "Scale the adapters by alpha over the rank's square root.")
    use_dora: bool = setting(False, "Also learn each adapted weight's magnitude (DoRA).")
    load_in_4bit: bool = setting(False, "Hold the frozen linear layers in NF4 under the adapters (QLoRA).")
    freeze_vision_tower: bool = setting(True, "With images: leave the vision tower as it is, and give it no adapters.")
    freeze_multi_modal_projector: bool | None = setting(
        None, "The same for the layers between the tower and the language model. Default: as for the tower."
    )


@dataclass(frozen=True, kw_only=True)
class ReaderSettings(Settings):
    """How files are read."""

    file_format: FileFormat | None = setting(None, "Default: detected, like most settings below.")
    encoding: str | None = setting(None, "The files' text encoding, such as cp1251.")
    delimiter: str | None = setting(None, "The character between cells, or the word tab. ' ' reads `LABEL text`.")
    quoting: bool | None = setting(None, "Do quotes enclose cells? false keeps them as text.")
    quotechar: str | None = setting(None, "The quote that encloses cells, such as '. Default: the double quote.")
    header_line: Natural | None = setting(None, "The line with the column names, from 1. 0 says there is none.")
    sheet_name: str | None = setting(None, "The workbook's sheet.")


@dataclass(frozen=True, kw_only=True)
class Reading(ReaderSettings):
    """With what other flags say of the rows, which helps to tell a file's format and to find its header."""

    named_columns: tuple[str, ...] = ()
    is_table: bool | None = None  # or plain text
    has_word_lines: bool | None = False  # as CoNLL does. None leaves it to the file
    has_former_defaults: bool = False  # then test rows among the training data, and a row of totals, are examples
    use: str | None = None  # train, validation or test, by which a workbook's sheets are chosen

    @classmethod
    def of(cls, flags: ReaderSettings, named: Iterable[str | None] = (), is_table: bool | None = None) -> Self:
        own = {name: getattr(flags, name) for name in vars(ReaderSettings())}
        return cls(**own, named_columns=tuple(filter(None, named)), is_table=is_table)


@dataclass(frozen=True, kw_only=True)
class TaskSettings(Settings):
    """A task's own flags subclass this. One that names a column ends in `_column`."""


@dataclass(frozen=True, kw_only=True)
class TemplateSettings(TaskSettings):
    """Prompts."""

    use_chat_template: bool | None = setting(
        None, "Put a prompt that is a text through the chat template. Default: if the model has one."
    )


@pydantic.with_config(extra="forbid")
class _DatasetKeys(TypedDict, total=False):
    path: Required[LocalPath]
    name: str | None
    split: str
    data_dir: str | None
    data_files: Any
    columns: list[str] | None
    fraction: Positive | None  # its share of the mixture, as in TRL


DatasetPart = Annotated[_DatasetKeys, pydantic.BeforeValidator(lambda v: load_yaml(v) if isinstance(v, str) else v)]


@dataclass(frozen=True, kw_only=True)
class DataSettings(ReaderSettings):
    """The examples, and how rows become them."""

    train_file: tuple[LocalPath, ...] | None = setting(None, "The training data: files, folders or globs.")
    mix_weights: tuple[NonNegative, ...] = setting((), "For each training file, the passes over it in an epoch.")
    validation_file: tuple[LocalPath, ...] | None = setting(None, "The evaluation data. Each also gets its own loss.")
    validation_split_percentage: Percentage | None = setting(None, "Evaluate on so much of the training data instead.")
    test_file: tuple[LocalPath, ...] | None = setting(None, "Data to score once, with the final model.")
    dataset_name: LocalPath | None = setting(None, "A data set on the Hugging Face Hub.")
    dataset_config_name: str | None = setting(None, "Its configuration.")
    dataset_train_split: str | None = setting(None, "Its split to train on. Default: train.")
    dataset_test_split: str | None = setting(None, "Its split to evaluate on. Default: validation, or else test.")
    datasets: tuple[DatasetPart, ...] | None = setting(
        None, "Several data sets, each as JSON with a path, and any of name, split, data_dir, data_files and columns."
    )
    task_name: str | None = setting(None, "A GLUE task, such as mrpc.")
    text_columns: tuple[str, ...] = setting((), "The text's column, or two for a pair: names or 0-based positions.")
    max_seq_length: Count | None = setting(
        None, "Tokens in an example at most. Default: the model's limit. For blocks and windows, at most 1024."
    )
    max_pixels: Count | None = setting(None, "Scale larger images down to so many pixels. Default: the processor's.")
    max_unknown_share: Annotated[float, pydantic.Field(ge=0, le=1)] | None = setting(
        None, "Refuse training data with a larger share of unknown tokens, or of targets that have one. Default: 0.2."
    )
    max_train_samples: Count | None = setting(None, "Use only the first so many training examples.")
    max_eval_samples: Count | None = setting(None, "Use only the first so many evaluation examples.")

    @override
    def _check(self) -> None:
        files = self.train_file or ()
        if self.datasets and (files or self.dataset_name or self.task_name):
            raise UsageError("--datasets takes the place of --train_file, --dataset_name and --task_name. Give one.")
        if self.mix_weights and (
            len(self.mix_weights) != max(len(self.datasets or files), 1) or not any(self.mix_weights)
        ):
            raise UsageError(
                f"--mix_weights has {len(self.mix_weights)} values for {len(self.datasets or files)} of "
                f"{'--datasets' if self.datasets else '--train_file'}. "
                "Give one for each, and not all 0."
            )
        if len(set(map(os.path.realpath, files))) < len(files):
            raise UsageError("--train_file names one file twice. To pass over it twice, give --mix_weights.")

    @property
    def names_datasets(self) -> bool:
        return bool(self.datasets or self.dataset_name or self.task_name)

    @property
    def files(self) -> list[str]:
        return [*(self.train_file or ()), *(self.validation_file or ()), *(self.test_file or ())]


@dataclass(frozen=True, kw_only=True)
class RunSettings(Settings):
    """Where a run is kept, and when it reports, evaluates and saves."""

    output_dir: LocalPath | None = setting(None, "The run's folder.")
    overwrite_output_dir: bool = setting(False, "Start afresh, removing what truestep wrote in the folder.")
    resume_from_checkpoint: LocalPath | None = setting(
        None, "A checkpoint or a run's folder. Default: the output folder."
    )
    do_train: bool = setting(True, "false only evaluates.")
    do_eval: bool | None = setting(None, "Evaluate at the end. Default: where there is evaluation data.")
    logging_steps: Steps = setting(10, "Steps between printed lines and points on the curves, or a share of all steps.")
    eval_strategy: Strategy | None = setting(None, "When to evaluate in training. Default: by eval_steps, else no.")
    eval_steps: Steps | None = setting(None, "Steps between evaluations, or a share. Default: logging_steps.")
    eval_on_start: bool = setting(False, "Evaluate before the first step too.")
    sample_prompts: LocalPath | None = setting(
        None, "A file of prompts to complete at each evaluation, into samples.jsonl."
    )
    save_strategy: Literal[Strategy, "best"] = setting(
        "steps", "When to save. A run always saves when it ends or stops."
    )
    save_steps: Steps = setting(500, "Steps between checkpoints, or a share of all steps.")
    save_total_limit: Count | None = setting(None, "Keep this many checkpoints, and always the best and the last.")
    checkpoint_url: str | None = setting(
        None, "Upload checkpoints there too, such as s3://bucket/run, and resume from it."
    )
    metric_for_best_model: str | None = setting(None, "The evaluation metric that picks the best checkpoint.")
    greater_is_better: bool | None = setting(None, "Default: by the metric's name, and else true.")
    load_best_model_at_end: bool = setting(False, "Make the best checkpoint the final model.")
    early_stopping_patience: Count | None = setting(None, "Stop after so many evaluations in a row that set no record.")
    report_to: tuple[Literal["none", "all", "tensorboard", "wandb", "mlflow"], ...] = setting(
        ("tensorboard",), "Where curves go."
    )
    max_restarts: Natural = setting(0, "Restart from the last checkpoint this many times after a failure.")
    profile: bool = setting(False, "Write a torch profiler trace of a few steps.")
    push_to_hub: bool = setting(False, "Upload the final model and its card, and nothing else.")
    hub_model_id: str | None = setting(None, "The repository for that. Default: the run's folder's name.")
    hub_private_repo: bool | None = setting(None, "false uploads to a public repository. Default: a private one.")

    @override
    def _check(self) -> None:
        if self.checkpoint_url and not self.do_train:
            raise UsageError("--checkpoint_url needs training, and --do_train is false. Drop it.")

    @property
    def asks_for_evaluations(self) -> bool:
        return self.eval_on_start or (self.eval_strategy or ("steps" if self.eval_steps else "no")) != "no"

    @property
    def needs_evaluation(self) -> bool:
        return bool(self.do_eval or self.asks_for_evaluations or (self.do_train and self.keeps_best))

    @property
    def validation_period(self) -> TrainUnit | None:
        return _period(*self.evaluation_timing)

    @property
    def evaluation_timing(self) -> tuple[str, float | None]:
        """The strategy and its steps. Where only a best checkpoint is asked for, each save is evaluated."""
        strategy: str = self.eval_strategy or ("steps" if self.eval_steps else "no")
        steps = self.eval_steps or self.logging_steps
        if strategy == "no" and self.keeps_best:
            strategy, steps = self.save_strategy.replace("best", "epoch"), self.save_steps
        return strategy, steps if strategy == "steps" else None

    @property
    def reporting_period(self) -> TrainUnit | None:
        return _period("steps", self.logging_steps)

    @property
    def checkpoint_period(self) -> TrainUnit | None:
        return _period(self.save_strategy, self.save_steps)

    @property
    def keeps_best(self) -> bool:
        return bool(self.metric_for_best_model or self.load_best_model_at_end or self.save_strategy == "best")


def _period(strategy: str, steps: float | None) -> TrainUnit | None:
    if strategy == "steps" and steps is not None:
        return ShareOfRun(1, steps) if steps < 1 else Batch(int(steps))
    return Epoch(1) if strategy == "epoch" else None


@dataclass(frozen=True, kw_only=True)
class Job:
    """Everything that `truestep train` was told."""

    model: ModelSettings = field(default_factory=ModelSettings)
    data: DataSettings = field(default_factory=DataSettings)
    recipe: Recipe = field(default_factory=Recipe)
    layout: Layout = field(default_factory=Layout)
    run: RunSettings = field(default_factory=RunSettings)
    task_flags: dict[str, Any] = field(default_factory=dict)  # --task, and every task's own
    command: tuple[str, ...] = ()  # its words, without secrets
    states_rate: bool = True  # else the task's own learning rate replaces the recipe's default
    is_trls: bool = False  # its file was written for TRL, whose command names the task
    settings_files: tuple[str, ...] = ()  # that it was read from
    # What a caller in Python gives as objects.
    sources: dict[str, Any] = field(default_factory=dict)  # of rows, by the names that `data` has among its files
    loaded: Any = None  # a LoadedModel
    tokenizer: Any = None

    def as_dicts(self) -> dict[str, dict[str, Any]]:
        """For run.json and --dry_run, where a task's flags count among the data's."""
        groups = {name: as_json(getattr(self, name)) for name in ("model", "data", "recipe", "layout", "run")}
        files = {
            name: paths[0] for name, paths in groups["data"].items() if name.endswith("_file") and len(paths or ()) == 1
        }
        groups["run"]["checkpoint_url"] = self.run.checkpoint_url and shown(self.run.checkpoint_url)
        return groups | {"data": json.loads(json.dumps(self.task_flags)) | groups["data"] | files}
