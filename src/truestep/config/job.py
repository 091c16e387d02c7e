"""The rest of a `truestep train` job: the model, the data, and the run's bookkeeping."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from truestep.config.as_json import as_json
from truestep.config.fields import Count, Fraction, LocalPath, Natural, Positive, Settings, setting
from truestep.config.layout import Layout
from truestep.config.recipe import Recipe
from truestep.config.units import Batch, Epoch, TrainUnit

FileFormat = Literal["csv", "tsv", "json", "jsonl", "parquet", "xlsx", "text"]
Strategy = Literal["no", "steps", "epoch"]


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Settings):
    """The model to fine-tune."""

    model_name_or_path: LocalPath | None = setting(None, "A Hugging Face model's name, or its folder.")
    model_revision: str | None = setting(None, "A branch, tag or commit of the model on the Hub. Default: main.")
    trust_remote_code: bool = setting(False, "Allow the model's repository to run its own code.")
    lora_r: Natural = setting(0, "Train LoRA adapters of this rank. 0 trains the whole model.")
    lora_alpha: Positive | None = setting(None, "LoRA's scale. Default: twice the rank.")
    lora_dropout: Fraction = setting(0.0, "Dropout on the adapters' input.")
    lora_target_modules: tuple[str, ...] = setting((), "The modules to adapt. Default: all linear layers but the head.")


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

    @classmethod
    def of(cls, flags: ReaderSettings, named: Iterable[str | None] = (), is_table: bool | None = None) -> Self:
        own = {name: getattr(flags, name) for name in vars(ReaderSettings())}
        return cls(**own, named_columns=tuple(filter(None, named)), is_table=is_table)


@dataclass(frozen=True, kw_only=True)
class TaskSettings(Settings):
    """A task's own flags subclass this. One that names a column ends in `_column`."""


@dataclass(frozen=True, kw_only=True)
class DataSettings(ReaderSettings):
    """The examples, and how rows become them."""

    train_file: LocalPath | None = setting(None, "The training data: a file, a folder or a glob.")
    validation_file: LocalPath | None = setting(None, "The evaluation data.")
    dataset_name: LocalPath | None = setting(None, "A data set on the Hugging Face Hub.")
    dataset_config_name: str | None = setting(None, "Its configuration.")
    task_name: str | None = setting(None, "A GLUE task, such as mrpc.")
    text_columns: tuple[str, ...] = setting((), "The text's column, or two for a pair: names or 0-based positions.")
    max_seq_length: Count | None = setting(None, "Tokens in an example at most. Default: the model's limit, to 1024.")
    max_train_samples: Count | None = setting(None, "Use only the first so many training examples.")
    max_eval_samples: Count | None = setting(None, "Use only the first so many evaluation examples.")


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
    logging_steps: Count = setting(10, "Steps between printed lines and points on the curves.")
    eval_strategy: Strategy | None = setting(None, "When to evaluate in training. Default: by eval_steps, else no.")
    eval_steps: Count | None = setting(None, "Steps between evaluations. Default under that strategy: logging_steps.")
    eval_on_start: bool = setting(False, "Evaluate before the first step too.")
    sample_prompts: LocalPath | None = setting(
        None, "A file of prompts to complete at each evaluation, into samples.jsonl."
    )
    save_strategy: Strategy = setting("steps", "When to save in training. A run always saves when it ends or stops.")
    save_steps: Count = setting(500, "Steps between checkpoints.")
    save_total_limit: Count | None = setting(None, "Keep this many checkpoints, and always the best and the last.")
    metric_for_best_model: str | None = setting(None, "The evaluation metric that picks the best checkpoint.")
    greater_is_better: bool | None = setting(None, "Default: by the metric's name, and else true.")
    load_best_model_at_end: bool = setting(False, "Make the best checkpoint the final model.")
    report_to: tuple[Literal["none", "tensorboard", "wandb", "mlflow"], ...] = setting(
        ("tensorboard",), "Where curves go."
    )
    max_restarts: Natural = setting(0, "Restart from the last checkpoint this many times after a failure.")
    profile: bool = setting(False, "Write a torch profiler trace of a few steps.")

    @property
    def asked_validation_period(self) -> TrainUnit | None:
        return _period(
            self.eval_strategy or ("steps" if self.eval_steps else "no"), self.eval_steps or self.logging_steps
        )

    @property
    def validation_period(self) -> TrainUnit | None:
        """Where a best checkpoint is wanted and no period is asked for, each save is evaluated."""
        return self.asked_validation_period or (self.checkpoint_period if self.keeps_best else None)

    @property
    def checkpoint_period(self) -> TrainUnit | None:
        return _period(self.save_strategy, self.save_steps)

    @property
    def keeps_best(self) -> bool:
        return bool(self.metric_for_best_model or self.load_best_model_at_end)


def _period(strategy: Strategy, steps: int) -> TrainUnit | None:
    return {"no": None, "epoch": Epoch(1), "steps": Batch(steps)}[strategy]


@dataclass(frozen=True, kw_only=True)
class Job:
    """Everything that `truestep train` was told."""

    model: ModelSettings = field(default_factory=ModelSettings)
    data: DataSettings = field(default_factory=DataSettings)
    recipe: Recipe = field(default_factory=Recipe)
    layout: Layout = field(default_factory=Layout)
    run: RunSettings = field(default_factory=RunSettings)
    task_flags: dict[str, Any] = field(default_factory=dict)  # --task, and every task's own
    settings_files: tuple[str, ...] = ()  # that it was read from

    def as_dicts(self) -> dict[str, dict[str, Any]]:
        """For run.json and --dry_run, where a task's flags count among the data's."""
        groups = {name: as_json(getattr(self, name)) for name in ("model", "data", "recipe", "layout", "run")}
        return groups | {"data": self.task_flags | groups["data"]}
