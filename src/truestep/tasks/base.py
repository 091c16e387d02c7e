"""What a task is. Nothing here imports torch, so `truestep data` and the flags need none."""

import abc
import enum
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from truestep.config.job import DataSettings, TaskSettings
from truestep.config.recipe import Recipe
from truestep.data.columns import Schema
from truestep.data.example import IGNORED, Example, image_places
from truestep.data.readers.table import Table, Tally
from truestep.data.store.token_store import TokenStore
from truestep.data.text.encode import Encoder
from truestep.data.text.records import Record
from truestep.tasks.mismatches import AnotherJob, Mismatch, mismatch_of_language_model
from truestep.tasks.survey import Scan, Survey, count_rows


class Certainty(enum.IntEnum):
    """How surely a table is a task's. The surest task gets it, and a tie is for the user to settle."""

    NONE = 0
    GUESS = 1  # from the cells' content
    FAIR = 2
    LIKELY = 3
    SURE = 4
    CERTAIN = 5  # from a shape of cells, or a kind of model, that no other task takes


class Match(NamedTuple):
    certainty: Certainty = Certainty.NONE
    evidence: str = ""  # what the table has, such as "a column 'label'"


class Task(abc.ABC):
    name: ClassVar[str]  # for --task. It is stored in runs, so it never changes
    needs: ClassVar[str]  # the flags that settle its columns, for a table that is no task's
    settings_class: ClassVar[type[TaskSettings]] = TaskSettings
    reads_plain_text: ClassVar[bool] = False
    takes_texts_too: ClassVar[bool] = False  # further files may hold documents, of which every token is learned
    takes_images: ClassVar[bool] = False  # with a vision-language model. Its encoder is then an ImageEncoder
    reads_word_lines: ClassVar[bool] = False  # files with a word on each line, as in CoNLL
    encoder_class: ClassVar[type[Encoder]] = Encoder  # the kind of encoder that `examples` is given
    shares_prefixes: ClassVar[bool] = False  # a causal model may compute a common start once
    needs_decoder: ClassVar[bool] = False  # it trains a language model, which an encoder-decoder is not
    keeps_rows_whole: ClassVar[bool] = False  # rows are cut only at the model's own limit, or at a stated one
    keeps_reference: ClassVar[bool] = False  # the reference is run during training, and not only before it
    learning_rate: ClassVar[float] = Recipe.learning_rate  # the default of --learning_rate
    surveys_together: ClassVar[bool] = False  # its survey reads all training files, and not only the first
    # These classes are named as "module:Class", since importing them would import torch.
    trial: ClassVar[str]  # a ModelTrial
    predictor: ClassVar[str | None] = None  # a Predictor, for `truestep predict`

    def __init__(self, data: DataSettings, flags: Mapping[str, Any]) -> None:
        self.data, self.is_named = data, flags.get("task") == self.name
        self.config: Any = None  # the model's config, once a model is named
        self.model_settings: Any = None  # what `read_model` found. It enters the cache's key
        # True for a stored run that began before the defaults in CHANGELOG.md changed. No user gives this flag.
        self.has_former_defaults = flags.get("former_defaults", False)
        own = vars(self.settings_class())
        self.settings: Any = self.settings_class.from_flags({name: flags[name] for name in flags if name in own})

    @property
    def use_chat_template(self) -> bool | None:
        """Whether a text prompt goes through the chat template. None means: if the tokenizer has one."""
        stated = getattr(self.settings, "use_chat_template", False)
        return bool(stated) if self.has_former_defaults else stated

    def read_model(self, config: Any, revision: str | None) -> None:
        """Reads into `model_settings` what the examples need of the model besides its config and tokenizer."""
        self.model_settings = None

    def longest_row(self, limit: int, tokenizer: Any) -> int:
        """The most tokens in a row, for a task that keeps rows whole. `limit` is what the model can read."""
        return limit

    def trial_for(self, facts: Mapping[str, Any]) -> str:
        return self.trial

    @classmethod
    def stated_flags(cls, data: DataSettings, flags: Mapping[str, Any]) -> list[str]:
        """The flags of this task that the user gave. They rule out the tasks that lack them."""
        return [name for name, default in vars(cls.settings_class()).items() if flags.get(name, default) != default]

    def refuse_unless_named(self, table: Table, mismatch: Mismatch | None) -> list[str]:
        """Raises the mismatch, or returns it as a note if --task was given, as it is when a run resumes."""
        if mismatch is None:
            return []
        if mismatch.is_final and not self.has_former_defaults:
            raise AnotherJob(f"{table.name}: {mismatch.cause}. {mismatch.remedy}.")
        if self.is_named:
            return [f"{mismatch.cause}. It is read for {self.name} all the same, as --task says."]
        raise AnotherJob(
            f"{table.name}: {mismatch.cause}. {mismatch.remedy}. To go on anyway, give --task {self.name}."
        )

    @abc.abstractmethod
    def match(self, table: Table) -> Match:
        """How surely the table is meant for this task. It is asked only if the flags allow several tasks."""

    @abc.abstractmethod
    def schema(self, table: Table, like: Schema | None) -> Schema:
        """Which columns hold what, or UnclearTask. `like` is the training data's, where this is evaluation data."""

    @abc.abstractmethod
    def records(self, table: Table, schema: Schema, tally: Tally) -> Iterator[Record]:
        """Checks each row and yields it as a record. Rows that are skipped are counted on the tally."""

    def checked_survey(self, scan: Scan) -> Survey:
        if self.needs_decoder:
            scan.table.notes += self.refuse_unless_named(scan.table, mismatch_of_language_model(scan))
        return self.survey(scan)

    def survey(self, scan: Scan) -> Survey:
        """Reads the rows once without a tokenizer, to find bad input before the slow work."""
        return count_rows(scan, self.records)

    @abc.abstractmethod
    def examples(self, scan: Scan, survey: Survey, encoder: Encoder) -> Iterator[Example]:
        """Tokenizes the rows for the cache. `survey.records` reads them again, and shows the progress."""

    def weight(self, example: Example) -> int:
        """What the example adds to the loss's denominator."""
        return 1

    def needs_reference(self, *, trains: bool = True) -> bool:
        """Whether the loss compares the model with another. If so, the task's settings need a `ref_model`."""
        return False

    def teacher(self) -> str | None:
        """The name of the model that the loss imitates, if it has one."""
        return None

    def steps_per_batch(self) -> int:
        return 1

    def column_flags(self, schema: Schema) -> dict[str, Any]:
        """The flags that would name these columns, for --dry_run."""
        return {"text_columns": list(schema.inputs)}

    def labelled_tokens(self, store: TokenStore) -> int | None:
        """The number of tokens with a loss, which `truestep data` shows."""
        return None if store[0].labels is None else store.total_weight

    def shown_text(self, example: Example, facts: Mapping[str, Any], tokenizer: Any) -> list[tuple[str, bool]]:
        """For `truestep data`: each stretch of the text, and whether it is learned."""
        ids = example.input_ids.tolist()
        # Nothing predicts the first token, so it is never learned.
        learned = [False] * len(ids) if example.labels is None else [False, *(example.labels[1:] != IGNORED).tolist()]
        runs = itertools.groupby(zip(ids, learned, strict=True), key=lambda pair: pair[1])
        return [(_spelt([token for token, _ in run], example, tokenizer), labelled) for labelled, run in runs]

    def shown_target(self, example: Example, facts: Mapping[str, Any]) -> Any:
        """The example's target, as `truestep data` shows it."""
        return example.target


def _spelt(ids: list[int], example: Example, tokenizer: Any) -> str:
    texts = []
    for is_image, run in itertools.groupby(ids, lambda token: token < 0):
        own = list(run)
        if is_image:
            width, height = example.images[int(image_places(np.array(own))[0][0])].size
            texts.append(f"({len(own):,} tokens of an image of {width} x {height})")
        else:
            texts.append(tokenizer.decode(own))
    return "".join(texts)
