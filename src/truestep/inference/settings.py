"""The settings of `truestep predict`, `generate` and `chat`. Imports no torch."""

from dataclasses import dataclass
from typing import Annotated, Literal

import pydantic
from typing_extensions import override

from truestep.config.fields import Count, LocalPath, Natural, NonNegative, Settings, setting
from truestep.config.job import ReaderSettings
from truestep.errors import UsageError

DTYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
DTYPE_NAMES |= {name: name for name in DTYPE_NAMES.values()}
Dtype = Literal["auto", "float32", "bfloat16", "float16", "fp32", "bf16", "fp16"]
TopP = Annotated[float, pydantic.Field(gt=0, le=1)]


@dataclass(frozen=True, kw_only=True)
class LoadingSettings(Settings):
    """The model, and how it runs."""

    model_name_or_path: LocalPath | None = setting(
        None, "A Hub name, or a model's, adapter's, run's or checkpoint's folder."
    )
    model_revision: str | None = setting(None, "A branch, tag or commit of the model on the Hub. Default: main.")
    trust_remote_code: bool = setting(False, "Allow the model's repository to run its own code.")
    dtype: Dtype = setting("auto", "auto is float32 on a CPU, and on a GPU the run's precision, else the stored type.")
    compile: str = setting("auto", "auto (compile where it pays), off, or a Dynamo backend such as inductor.")

    @override
    def _check(self) -> None:
        if self.model_name_or_path is None:
            raise UsageError("--model_name_or_path is missing. Give a Hugging Face model's name, or a folder.")


@dataclass(frozen=True, kw_only=True)
class EngineSettings(LoadingSettings):
    """The model, and how it runs."""

    num_processes: Count | None = setting(None, "Processes that share out the rows. Default: the launcher's, else 1.")
    tensor_parallel: Count = setting(1, "Split the model across this many processes instead.")

    @override
    def _check(self) -> None:
        super()._check()
        if self.tensor_parallel > 1 and self.num_processes not in (None, self.tensor_parallel):
            raise UsageError("--tensor_parallel sets the number of processes itself. Drop --num_processes.")


@dataclass(frozen=True, kw_only=True)
class FileSettings(ReaderSettings):
    """The rows, in and out."""

    input_file: LocalPath | None = setting(None, "A file, a folder or a glob, in any format that train reads.")
    output_file: LocalPath | None = setting(
        None, "A new .jsonl or .csv file. The same command again resumes after a stop."
    )


@dataclass(frozen=True, kw_only=True)
class PredictSettings(Settings):
    """What is predicted from."""

    text_columns: tuple[str, ...] = setting((), "The text's column, or two for a pair: names or 0-based positions.")
    label_column: str | None = setting(None, "The true label's column, for metrics. Default: by its name, if any.")
    max_seq_length: Count | None = setting(
        None, "Tokens in a row at most. Default: the model's own limit, or its training's. For a tagger, at most 1024."
    )
    batch_size: Count | None = setting(None, "Rows in a forward pass at most. Default: by their tokens.")
    top_k: Count | None = setting(None, "Write only so many of the highest scores, best first. Default: all.")


@dataclass(frozen=True, kw_only=True)
class SamplingSettings(Settings):
    system: str | None = setting(None, "A system message to open each conversation with.")
    max_new_tokens: Count = setting(256, "New tokens in a completion at most.")
    temperature: NonNegative = setting(0.0, "0 takes the likeliest token. Above 0, tokens are sampled.")
    top_p: TopP = setting(1.0, "Sample from the likeliest tokens that hold this much probability.")
    seed: Natural = setting(42, "With a row's number, it decides the row's samples.")
    stop: tuple[str, ...] = setting((), "Texts or special tokens that end a completion, and are left out of it.")
    max_pixels: Count | None = setting(None, "Scale larger images down to so many pixels. Default: as in training.")

    @override
    def _check(self) -> None:
        if self.top_p < 1 and not self.temperature:
            raise UsageError("--top_p is for sampling, and the temperature is 0. Give --temperature 1, or drop it.")
        if "" in self.stop:
            raise UsageError("--stop cannot be an empty text. Give the text that ends a completion.")


@dataclass(frozen=True, kw_only=True)
class GenerateSettings(SamplingSettings):
    """What is written."""

    prompt: str | None = setting(None, "One prompt, in place of --input_file. Its completion is printed as it comes.")
    image: tuple[LocalPath, ...] = setting((), "Images for --prompt. They come first, or where it says <image>.")
    prompt_column: str | None = setting(None, "The column of prompts or conversations. Default: by its name.")
    chat: bool | None = setting(
        None, "Send each prompt through the chat template, as --system does. Default: if truestep trained it so."
    )
    batch_size: Count = setting(8, "Rows that a process completes side by side.")
    num_return_sequences: Count = setting(1, "Samples for each prompt. Several are written as a list, `completions`.")
    num_beams: Count | None = setting(None, "An encoder-decoder's beams. Default: the model's own, unless sampling.")

    @override
    def _check(self) -> None:
        super()._check()
        if self.chat is False and self.system is not None:
            raise UsageError("--system needs the chat template, and --chat is false. Drop one of them.")
        if self.num_return_sequences > 1 and not self.temperature:
            raise UsageError("--num_return_sequences would repeat the one greedy completion. Give --temperature 1.")
        if self.temperature and (self.num_beams or 1) > 1:
            raise UsageError(
                "--num_beams searches for the likeliest text, and --temperature samples. Drop one of them."
            )


@dataclass(frozen=True, kw_only=True)
class ChatSettings(SamplingSettings):
    """The conversation."""

    max_new_tokens: Count = setting(1024, "New tokens in an answer at most.")
    seed: Natural = setting(42, "With a message's number, it decides the answer's samples.")
    image: tuple[LocalPath, ...] = setting((), "Images for the first message. `/image PATH` adds one to the next.")
