"""From one source to its tokenized examples, through the cache."""

import dataclasses
import datetime
import functools
import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from truestep.data.columns import Schema
from truestep.data.images.format import ImageFormat
from truestep.data.readers.sources import Source
from truestep.data.readers.table import Table, about, plural
from truestep.data.store import cache
from truestep.data.store.token_store import TokenStore, write_store
from truestep.data.text.encode import NO_LABELLED_TOKEN, Encoder
from truestep.data.text.image_encoder import ImageEncoder
from truestep.data.text.template import fix_day
from truestep.data.text.unknown import MOST_UNKNOWN
from truestep.errors import UsageError
from truestep.models.positions import position_limit
from truestep.tasks.registry import Candidates
from truestep.tasks.survey import OnProgress, Scan

_MUCH_CUT_OFF = 0.1
# These settings stay out of the cache key, which has their effect: the files' content, the limit and the length.
_NOT_IN_KEY = (
    "train_file",
    "mix_weights",
    "validation_file",
    "validation_split_percentage",
    "test_file",
    "dataset_name",
    "dataset_config_name",
    "datasets",
    "max_seq_length",
    "max_train_samples",
    "max_eval_samples",
)


@dataclass(frozen=True)
class Split:
    source: Source
    store: TokenStore
    report: dict[str, Any]  # what was found while the split was built

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def schema(self) -> Schema:
        return Schema(**self.report["schema"] | {"inputs": tuple(self.report["schema"]["inputs"])})

    @property
    def columns(self) -> list[str]:
        return self.report["outline"]["columns"]

    @property
    def notices(self) -> list[str]:
        return [about(self.name, note) for note in self.report["notes"]]


@dataclass
class SplitTokenizer:
    """Any number of processes may build a split at once: one tokenizes, and the others wait and map its result."""

    candidates: Candidates
    tokenizer: Any
    config: Any  # the model's
    max_length: int
    progress: OnProgress | None = None
    day: str = dataclasses.field(default_factory=lambda: datetime.date.today().isoformat())
    model_limit: int | None = None  # takes the place of `max_length` for a task that keeps rows whole
    only_reports: bool = False  # a file that training would refuse is then tokenized too, for `truestep data`
    image_format: Callable[[], ImageFormat] | None = None  # loads the processor, for a model that sees images
    images: ImageFormat | None = None  # its result, once the rows turn out to have images

    def __post_init__(self) -> None:
        options = {name: value for name, value in vars(self.candidates.data).items() if name not in _NOT_IN_KEY}
        options |= {name: value for name, value in self.candidates.flags.items() if value is not None}
        options["is_trls"] = self.candidates.is_trls
        for task in self.candidates.tasks:
            task.config = self.config
        # The model gets rows for any tokens that only its tokenizer has.
        self._vocab_size = max(getattr(self.config.get_text_config(), "vocab_size", None) or 0, len(self.tokenizer))
        kinds = [SplitTokenizer, Candidates, *map(type, self.candidates.tasks)]
        code = [Path(inspect.getfile(kind)).parent for kind in kinds]
        self.written_day = fix_day(self.tokenizer, self.day)
        model = [self.written_day, cache.tokenizer_digest(self.tokenizer), cache.config_digest(self.config)]
        model += [repr(task.model_settings) for task in self.candidates.tasks]
        model += [self.images.settings] if self.images else []
        self._key = [cache.code_digest(code), model, options, self.max_length, self.model_limit]

    def build(
        self, source: Source, limit: int | None, training: bool, like: Split | None, others: Sequence[Source] = ()
    ) -> Split:
        """`like` is the first training file's split, and `others` are the training files after this first one."""
        others = others if others and self.candidates.choose(source.open())[0].surveys_together else ()
        files = [file for each in (source, *others) for file in each.files]
        stamps, content = cache.file_stamps(files), list(map(cache.file_digest, files))
        follows = like and [like.columns, *(like.report[name] for name in ("task", "schema", "facts"))]

        def write(folder: Path) -> dict[str, Any]:
            report = self._write(folder, source.open(), limit, training, like, [each.open() for each in others])
            if cache.file_stamps(files) != stamps:
                raise UsageError(f"{source.name} changed while it was read. Start again once it is complete.")
            return report

        key = cache.digest([self._key, content, source.identity, training, limit, follows])
        split = Split(source, *cache.cached(key, write))
        if split.report["refusal"] and not (self.only_reports and len(split.store)):
            raise UsageError(split.report["refusal"])
        return split

    def _write(
        self, folder: Path, table: Table, limit: int | None, training: bool, like: Split | None, others: list[Table]
    ) -> dict[str, Any]:
        if like is None:
            task, schema = self.candidates.choose(table)
        else:
            task = self.candidates[like.report["task"]]
            schema = self.candidates.follow(task, table, like.schema, like.columns, training)
        scans = [Scan(each, self.candidates.follow(task, each, schema, table.columns), None, True) for each in others]
        facts = like.report["facts"] if like else None
        scan = Scan(table, schema, limit, training, facts, self.config, self.progress, scans)
        survey, tally = task.checked_survey(scan), table.new_tally()
        keeps_whole = task.keeps_rows_whole and schema.kind != "documents" and not task.has_former_defaults
        limit_of_model = self.model_limit if keeps_whole else None
        max_length = task.longest_row(limit_of_model, self.tokenizer) if limit_of_model else self.max_length
        rules: dict[str, Any] = {"use_chat_template": task.use_chat_template, "allows_losses": task.has_former_defaults}
        make_encoder = functools.partial(ImageEncoder, images=self.images) if self.images else task.encoder_class
        encoder = make_encoder(self.tokenizer, max_length, self._vocab_size, tally, **rules)
        examples = itertools.islice(task.examples(scan, survey, encoder), limit)
        write_store(folder, examples, task.weight, with_images=bool(self.images))
        store = TokenStore(folder)
        most_unknown, unknown, refusal = task.data.max_unknown_share, encoder.unknown.describe(), None
        if most_unknown is None:
            most_unknown = 1 if task.has_former_defaults else MOST_UNKNOWN
        if training and encoder.unknown.share > most_unknown:
            refusal = (
                f"{table.name}: {unknown}. That is over the limit of {most_unknown:.0%}. Choose a model whose "
                "tokenizer can spell this text, or give --max_unknown_share 1 to train all the same."
            )
        if not store.total_weight:
            cause = f"Every row is cut off before its answer, at {max_length:,} tokens. {self._longer(encoder)}"
            if encoder.truncated < len(store):
                cause = (
                    "Rows need an assistant's turn that is not marked to be left out, a completion, "
                    "or labels other than -100, after a first token."
                )
            refusal = f"{table.name} has no labelled token at all, so there is nothing to learn. {cause}"
        notes = [] if like and like.schema == schema else [schema.describe(task.name, table)]
        notes += survey.notes + encoder.notes() + tally.notes() + ([f"{unknown}."] if unknown else [])
        if encoder.share_cut_off > _MUCH_CUT_OFF and not refusal:
            share = f"{encoder.share_cut_off:.0%} of the text to learn from is cut off at {max_length:,} tokens"
            notes.append(f"Warning: {share}. {self._longer(encoder)}")
        if len(store) == limit:
            notes.append(f"only the first {plural(limit, 'example')} used, as asked.")
        counts = {"truncated": encoder.truncated, "without_labelled_tokens": tally.counts[NO_LABELLED_TOKEN]}
        counts |= {"images": _count_images(store)} if self.images else {}
        return {
            "task": task.name,
            "schema": dataclasses.asdict(schema),
            "facts": survey.facts,
            "outline": survey.outline(table) | {"lengths": _percentiles(encoder.full_lengths)} | counts,
            "max_length": max_length,
            "chat_template": encoder.supplied_template,
            "has_bare_prompts": encoder.has_bare_prompts,
            "refusal": refusal,
            "end_tokens": encoder.end_tokens,
            "notes": notes,
        }

    def _longer(self, encoder: Encoder) -> str:
        lengths = _percentiles(encoder.full_lengths)
        figures = (
            f"The rows have {lengths['min']:,} to {lengths['max']:,} tokens, and half have over {lengths['p50']:,}."
        )
        limit = position_limit(self.config) or lengths["max"]
        if lengths["max"] <= limit:
            most = f" {lengths['p90']} keeps nine in ten." * (encoder.max_length < lengths["p90"] < lengths["max"])
            return f"{figures} --max_seq_length {lengths['max']} keeps them whole.{most}"
        more = f", and --max_seq_length {limit} uses them all" if encoder.max_length < limit else ""
        return f"{figures} The model has {limit:,} positions{more}. To keep every row whole, choose a model with more."


def _count_images(store: TokenStore) -> Any:
    shown, distinct, tokens = 0, set[int](), 0
    for example in store:
        shown, tokens = shown + len(example.images), tokens + int((example.input_ids < 0).sum())
        distinct.update(example.images)
    return {"shown": shown, "distinct": len(distinct), "tokens": tokens}


def _percentiles(counts: Counter[int]) -> dict[str, int]:
    lengths = sorted(counts)
    ranks = np.cumsum([counts[length] for length in lengths])
    shares = {"min": 0, "p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}
    return {name: lengths[np.searchsorted(ranks, share * ranks[-1])] for name, share in shares.items()}
