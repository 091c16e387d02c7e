"""From the data settings to tokenized examples, through the cache."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from truestep.config.job import DataSettings, Task
from truestep.data.columns import Schema, choose_schema
from truestep.data.example import Example
from truestep.data.readers.sources import Source, find_sources
from truestep.data.readers.table import Table, listing, plural
from truestep.data.store import cache
from truestep.data.store.token_store import TokenStore, write_store
from truestep.data.text.encode import NO_LABELLED_TOKEN, Encoder
from truestep.data.text.records import read_records
from truestep.errors import UsageError
from truestep.tasks.classification.labels import Labels
from truestep.tasks.survey import PROGRESS_ROWS, Progress, Survey, survey

T = TypeVar("T")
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
    label_names: tuple[str, ...] | None  # None for regression and language models
    is_regression: bool
    notices: list[str]
    chat_template: str | None  # the plain template, where the tokenizer had none: save it with the model


@dataclass(frozen=True)
class Split:
    name: str
    store: TokenStore
    report: dict[str, Any]  # what building it found

    @property
    def schema(self) -> Schema:
        return Schema(**self.report["schema"] | {"inputs": tuple(self.report["schema"]["inputs"])})

    @property
    def labels(self) -> Labels | None:
        if (stored := self.report["labels"]) is None:
            return None
        return Labels(stored["names"] and tuple(stored["names"]), tuple(stored["numbered"]), stored["origin"])

    @property
    def notices(self) -> list[str]:
        return [f"{self.name}: {note}" for note in self.report["notes"]]


def prepare(
    settings: DataSettings,
    tokenizer: Any,
    *,
    max_length: int,
    vocab_size: int | None = None,
    known_labels: Sequence[str] | None = None,
    need_train: bool = True,
    progress: Progress | None = None,
) -> PreparedData:
    """Any number of processes may call this at once: one tokenizes, and the others wait and map its result.

    `known_labels` are a fine-tuned model's, whose order is kept where they cover the data's.
    """
    train_source, eval_source = find_sources(settings, need_train)
    builder = SplitBuilder(settings, tokenizer, max_length, vocab_size, known_labels, progress)
    train = builder.build(train_source, training=True) if train_source else None
    evaluation = builder.build(eval_source, training=False, like=train) if eval_source else None
    splits = [split for split in (train, evaluation) if split]
    labels = splits[0].labels
    return PreparedData(
        task=splits[0].schema.task,
        train=train.store if train else None,
        eval=evaluation.store if evaluation else None,
        label_names=labels.names if labels else None,
        is_regression=labels is not None and labels.names is None,
        notices=[notice for split in splits for notice in split.notices],
        chat_template=next(filter(None, (split.report["chat_template"] for split in splits)), None),
    )


@dataclass
class SplitBuilder:
    settings: DataSettings
    tokenizer: Any
    max_length: int
    vocab_size: int | None = None
    known_labels: Sequence[str] | None = None
    progress: Progress | None = None

    def __post_init__(self) -> None:
        options = {name: value for name, value in vars(self.settings).items() if name not in _NOT_IN_KEY}
        tokenizer = cache.tokenizer_digest(self.tokenizer)
        self._key = [cache.code_digest(), tokenizer, options, self.max_length, self.vocab_size, self.known_labels]

    def build(self, source: Source, training: bool, like: Split | None = None) -> Split:
        limit = self.settings.max_train_samples if training else self.settings.max_eval_samples
        stamps = cache.file_stamps(source.files)
        content = list(map(cache.file_digest, source.files))
        follows = like and (like.report["schema"], like.report["labels"])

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
        schema = choose_schema(table, self.settings, like.schema if like else None)
        found = survey(
            table,
            schema,
            self.settings,
            limit=limit,
            labels=like.labels if like else None,
            known_labels=self.known_labels,
            training=training,
            progress=self.progress,
        )
        if found.labels and found.labels.names and len(found.labels.names) < 2:
            raise UsageError(
                f"{table.name}: every row has the label {listing(found.labels.names)}, and a classifier needs two. "
                "Add the other classes' rows, or check --label_column."
            )
        tally = table.new_tally()
        encoder = Encoder(self.tokenizer, self.max_length, self.vocab_size, tally)
        examples = itertools.islice(self._examples(table, schema, found, encoder, limit), limit)
        write_store(folder, examples, labels_are_ids=schema.kind == "documents")
        store = TokenStore(folder)
        if not store.total_weight:
            cause = f"Every row ends before its answer at {self.max_length} tokens: raise --max_seq_length."
            if encoder.truncated < len(store):
                cause = "Rows need an assistant's turn, a completion, or labels other than -100, after a first token."
            raise UsageError(f"{table.name} has no labelled token at all, so there is nothing to learn. {cause}")
        notes = [] if like and like.schema == schema else [schema.describe(table)]
        notes += found.notes + encoder.notes() + tally.notes()
        if len(store) == limit:
            notes.append(f"only the first {plural(limit, 'example')} used, as asked.")
        return {
            **found.outline(table),
            "schema": dataclasses.asdict(schema),
            "labels": found.labels and dataclasses.asdict(found.labels),
            "lengths": _percentiles(encoder.full_lengths),
            "truncated": encoder.truncated,
            "without_labelled_tokens": tally.counts[NO_LABELLED_TOKEN],
            "chat_template": encoder.supplied_template,
            "notes": notes,
        }

    def _examples(
        self, table: Table, schema: Schema, found: Survey, encoder: Encoder, limit: int | None
    ) -> Iterator[Example]:
        if found.characters:
            advance = self._counter(table, found.characters, step=1)
            return (block for text in table.documents for block in encoder.plain_text(_counted(text(), advance, len)))
        rows = itertools.islice(read_records(table, schema, table.new_tally()), limit)
        advance = self._counter(table, found.rows, step=PROGRESS_ROWS)
        records = _counted(rows, advance, lambda _: 1)
        if schema.kind == "labelled":
            return encoder.labelled(records, found.target)
        if schema.kind == "tokens":
            return encoder.tokens(records, found.target)
        return encoder.documents(records) if schema.kind == "documents" else encoder.exchanges(records)

    def _counter(self, table: Table, total: int, step: int) -> Callable[[int], None]:
        done = 0

        def advance(amount: int) -> None:
            nonlocal done
            done += amount
            if self.progress and (done % step == 0 or done == total):
                self.progress(f"Tokenizing {table.name}", done, total)

        return advance


def _counted(items: Iterable[T], advance: Callable[[int], None], size: Callable[[T], int]) -> Iterator[T]:
    for item in items:
        advance(size(item))
        yield item


def _percentiles(counts: Counter[int]) -> dict[str, int]:
    lengths = sorted(counts)
    ranks = np.cumsum([counts[length] for length in lengths])
    shares = {"min": 0, "p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}
    return {name: lengths[np.searchsorted(ranks, share * ranks[-1])] for name, share in shares.items()}
