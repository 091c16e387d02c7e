"""From the data settings to tokenized examples, through the cache."""

import dataclasses
import datetime
import inspect
import itertools
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from truestep.data.columns import Schema
from truestep.data.readers.sources import Source, find_sources
from truestep.data.readers.table import Table, plural
from truestep.data.store import cache
from truestep.data.store.token_store import TokenStore, write_store
from truestep.data.text.encode import NO_LABELLED_TOKEN, Encoder
from truestep.data.text.template import fix_day
from truestep.errors import UsageError
from truestep.tasks.base import Task
from truestep.tasks.registry import Candidates, checked_schema
from truestep.tasks.survey import OnProgress, Scan

# What these decide enters a cache key as content, or as the split's own limit and length.
_NOT_IN_KEY = (
    "train_file",
    "validation_file",
    "dataset_name",
    "dataset_config_name",
    "max_seq_length",
    "max_train_samples",
    "max_eval_samples",
)


@dataclass(frozen=True)
class PreparedData:
    task: Task
    train: TokenStore | None
    eval: TokenStore | None
    facts: dict[str, Any]  # what the task's survey found
    notices: list[str]
    chat_template: str | dict[str, str] | None  # where the tokenizer's own would not write what is trained: save it
    end_tokens: list[int]  # that end the answers
    former_fingerprint: str | None  # the training data's under the first release, where a correction has changed it
    corrections: list[str]  # what is labelled otherwise since then
    day: str | None  # that the chat template writes as today's, if it does


@dataclass(frozen=True)
class Split:
    name: str
    store: TokenStore
    report: dict[str, Any]  # what building it found

    @property
    def schema(self) -> Schema:
        return Schema(**self.report["schema"] | {"inputs": tuple(self.report["schema"]["inputs"])})

    @property
    def notices(self) -> list[str]:
        return [f"{self.name}: {note}" for note in self.report["notes"]]


@dataclass
class SplitBuilder:
    """Any number of processes may build a split at once: one tokenizes, and the others wait and map its result."""

    candidates: Candidates
    tokenizer: Any
    config: Any  # the model's
    max_length: int
    progress: OnProgress | None = None
    day: str = dataclasses.field(default_factory=lambda: datetime.date.today().isoformat())

    def __post_init__(self) -> None:
        options = {name: value for name, value in vars(self.candidates.data).items() if name not in _NOT_IN_KEY}
        options |= {name: value for name, value in self.candidates.flags.items() if value is not None}
        # The model gets rows for any tokens that only its tokenizer has.
        self._vocab_size = max(getattr(self.config.get_text_config(), "vocab_size", None) or 0, len(self.tokenizer))
        code = [Path(__file__).parent, *(Path(inspect.getfile(type(task))).parent for task in self.candidates.tasks)]
        self._day = fix_day(self.tokenizer, self.day)
        model = [
            self._day,
            self.config.is_encoder_decoder,
            cache.tokenizer_digest(self.tokenizer),
            self._vocab_size,
            self.config.architectures,
            self.config.id2label,
        ]
        self._key = [cache.code_digest(code), model, options, self.max_length]

    def prepare(self, need_train: bool = True) -> PreparedData:
        train_source, eval_source = find_sources(self.candidates.data, self.candidates.reading, need_train)
        train = self.build(train_source, training=True) if train_source else None
        evaluation = self.build(eval_source, training=False, like=train) if eval_source else None
        splits = [split for split in (train, evaluation) if split]
        templates = filter(None, (split.report["chat_template"] for split in splits))
        return PreparedData(
            task=self.candidates[splits[0].report["task"]],
            train=train.store if train else None,
            eval=evaluation.store if evaluation else None,
            facts=splits[0].report["facts"],
            notices=[notice for split in splits for notice in split.notices],
            chat_template=max(templates, key=len, default=None),  # an adapted one also writes what a plain one does
            end_tokens=splits[0].report["end_tokens"],
            former_fingerprint=train.report["former_fingerprint"] if train else None,
            corrections=train.report["corrections"] if train else [],
            day=self._day if splits[0].report["end_tokens"] else None,  # or no conversation was written
        )

    def build(self, source: Source, training: bool, like: Split | None = None) -> Split:
        limit = self.candidates.data.max_train_samples if training else self.candidates.data.max_eval_samples
        stamps = cache.file_stamps(source.files)
        content = list(map(cache.file_digest, source.files))
        follows = like and [like.report[name] for name in ("task", "schema", "facts")]

        def write(folder: Path) -> dict[str, Any]:
            report = self._write(folder, source.open(), limit, training, like)
            if cache.file_stamps(source.files) != stamps:
                raise UsageError(f"{source.name} changed while it was read. Start again once it is complete.")
            return report

        key = cache.digest([self._key, content, source.identity, training, limit, follows])
        return Split(source.name, *cache.cached(key, write))

    def _write(
        self, folder: Path, table: Table, limit: int | None, training: bool, like: Split | None
    ) -> dict[str, Any]:
        if like is None:
            task, schema = self.candidates.choose(table)
        else:
            schema = checked_schema(task := self.candidates[like.report["task"]], table, like.schema)
        scan = Scan(table, schema, limit, training, like.report["facts"] if like else None, self.config, self.progress)
        survey, tally = task.survey(scan), table.new_tally()
        encoder = Encoder(self.tokenizer, self.max_length, self._vocab_size, tally)
        former = write_store(folder, itertools.islice(task.examples(scan, survey, encoder), limit), task.weight)
        store = TokenStore(folder)
        if not store.total_weight:
            cause = f"Every row ends before its answer at {self.max_length} tokens: raise --max_seq_length."
            if encoder.truncated < len(store):
                cause = (
                    "Rows need an assistant's turn that is not marked to be left out, a completion, "
                    "or labels other than -100, after a first token."
                )
            raise UsageError(f"{table.name} has no labelled token at all, so there is nothing to learn. {cause}")
        notes = [] if like and like.schema == schema else [schema.describe(task.name, table)]
        notes += survey.notes + encoder.notes() + tally.notes()
        if len(store) == limit:
            notes.append(f"only the first {plural(limit, 'example')} used, as asked.")
        counts = {"truncated": encoder.truncated, "without_labelled_tokens": tally.counts[NO_LABELLED_TOKEN]}
        return {
            "task": task.name,
            "schema": dataclasses.asdict(schema),
            "facts": survey.facts,
            "outline": survey.outline(table) | {"lengths": _percentiles(encoder.full_lengths)} | counts,
            "chat_template": encoder.supplied_template,
            "end_tokens": encoder.end_tokens,
            "former_fingerprint": None if encoder.corrections is None else former,
            "corrections": encoder.corrections or [],
            "notes": notes,
        }


def _percentiles(counts: Counter[int]) -> dict[str, int]:
    lengths = sorted(counts)
    ranks = np.cumsum([counts[length] for length in lengths])
    shares = {"min": 0, "p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}
    return {name: lengths[np.searchsorted(ranks, share * ranks[-1])] for name, share in shares.items()}
