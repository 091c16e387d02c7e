"""The settings of `truestep compare`. Imports no torch."""

from dataclasses import dataclass

from typing_extensions import override

from truestep.config.fields import Count, LocalPath, Settings, setting
from truestep.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class RowSettings(Settings):
    """The rows. Whatever is not given is as in the training of the first run."""

    test_file: LocalPath | None = setting(None, "Rows that no model was trained on, in any format that train reads.")
    max_eval_samples: Count | None = setting(None, "Use only the first so many rows.")
    task: str | None = setting(None, "As for train.")
    text_columns: tuple[str, ...] = setting((), "The text's column, or two for a pair.")
    label_column: str | None = setting(None, "The label's column.")
    prompt_column: str | None = setting(None, "The prompt's column.")
    completion_column: str | None = setting(None, "The right answer's column.")
    predict_with_generate: bool | None = setting(None, "For an encoder-decoder: also compare ROUGE and BLEU.")
    trust_remote_code: bool = setting(False, "Allow the models' repositories to run their own code.")

    @override
    def _check(self) -> None:
        if self.test_file is None:
            raise UsageError("--test_file is missing. Name a file of rows that no model was trained on.")


@dataclass(frozen=True, kw_only=True)
class AnswerSettings(Settings):
    """The answers, which are greedy."""

    generate: bool = setting(True, "Let language models answer the prompts, and score that too.")
    max_new_tokens: Count | None = setting(
        None, "New tokens in an answer at most. Default: 256, or more if a run on rollouts had more."
    )
    batch_size: Count = setting(16, "Rows that are answered side by side.")
    reward_funcs: tuple[LocalPath, ...] = setting((), "Also score the answers by these, as train takes them.")
    reward_model: LocalPath | None = setting(None, "Also give each run's win rate over the base, by this reward model.")


@dataclass(frozen=True, kw_only=True)
class PageSettings(Settings):
    """The page."""

    output_file: LocalPath = setting("compare.html", "Where the page goes.")
