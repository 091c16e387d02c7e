"""Kahneman-Tversky optimisation: a language model learns from single answers that are marked as good or bad."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal

import numpy as np
import xxhash
from typing_extensions import override

from truestep.config.fields import LocalPath, NonNegative, Positive, setting
from truestep.data import columns
from truestep.data.columns import Schema, UnclearTask
from truestep.data.example import GROUP, IGNORED, Example
from truestep.data.readers.table import Row, Table, Tally, excerpt, listing
from truestep.data.store.token_store import TokenStore
from truestep.data.text.encode import Encoder
from truestep.data.text.messages import Conversation
from truestep.data.text.records import Record, read_exchange
from truestep.errors import UsageError
from truestep.tasks.base import Certainty, Match
from truestep.tasks.mismatches import DESIRABLE
from truestep.tasks.pairs.rows import PAIRS, holds_pairs, pair_schema, read_pair
from truestep.tasks.pairs.sequences import answer_length, encoded
from truestep.tasks.sft import Sft, SftSettings
from truestep.tasks.survey import Scan, Survey, count_rows

LABELS = ("kto_tag", "label", DESIRABLE)
VERDICTS = {
    **dict.fromkeys(("true", "yes", "1", "1.0", "good", "desirable"), True),
    **dict.fromkeys(("false", "no", "0", "0.0", "bad", "undesirable"), False),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class KtoSettings(SftSettings):
    """KTO."""

    defaults: ClassVar[dict[str, Any]] = {
        "loss_type": "kto",
        "beta": 0.1,
        "desirable_weight": 1.0,
        "undesirable_weight": 1.0,
    }

    label_column: str | None = setting(None, "The label's column.")
    loss_type: Literal["kto", "apo_zero_unpaired"] | None = setting(
        None, "apo_zero_unpaired is the same loss without the KL term. Default: kto."
    )
    beta: Positive | None = setting(None, "The rewards' scale. Default: 0.1.")
    desirable_weight: NonNegative | None = setting(None, "The weight of a good answer's loss. Default: 1.")
    undesirable_weight: NonNegative | None = setting(None, "The weight of a bad answer's loss. Default: 1.")
    ref_model: LocalPath | None = setting(
        None, "The reference: a model or an adapter. Default: the model that the run starts from."
    )

    def resolved(self) -> dict[str, Any]:
        return {name: usual if (own := getattr(self, name)) is None else own for name, usual in self.defaults.items()}


class Kto(Sft):
    name = "kto"
    needs = "--task kto for answers that are marked as good or bad"
    settings_class = KtoSettings
    keeps_reference, takes_texts_too, takes_images = True, False, False
    learning_rate = 1e-6  # TRL's default
    trial = "truestep.tasks.kto.trial:KtoTrial"

    @override
    def needs_reference(self, *, trains: bool = True) -> bool:
        return True

    @override
    def match(self, table: Table) -> Match:
        """SFT is surer of such rows, and learns their good answers. So it takes a flag to choose KTO."""
        is_judged = super().match(table).certainty and columns.named(table, LABELS)
        return Match(Certainty.GUESS, "answers with a label") if is_judged else Match()

    @override
    def schema(self, table: Table, like: Schema | None) -> Schema:
        own = self.settings
        if holds_pairs(table) and not (own.label_column or own.completion_column):
            return pair_schema(table, self.data.text_columns, own.prompt_column)
        schema = super().schema(table, like)
        usual = columns.named(table, LABELS)
        label = columns.find_column(table, own.label_column, "label_column") if own.label_column else usual
        if label is None or schema.kind == "tokens":
            raise UnclearTask(
                f"{table.name}: KTO needs answers as text, each with a label of true or false, and the columns are "
                f"{listing(table.columns)}. Give --label_column."
            )
        extras = {role: column for role, column in schema.extras.items() if column != label}
        return dataclasses.replace(schema, extras=extras | {DESIRABLE: label})

    @override
    def records(self, table: Table, schema: Schema, tally: Tally) -> Iterator[Record]:
        """A record's content has an exchange for each answer, and its target says which of them are desirable."""
        for row in table:
            if schema.kind == PAIRS:
                yield Record(row, read_pair(row, schema, tally), (True, False))
            else:
                yield Record(row, (_last_answer(row, schema, tally),), (_verdict(row, schema.extras[DESIRABLE]),))

    @override
    def survey(self, scan: Scan) -> Survey:
        counts: collections.Counter[bool] = collections.Counter()
        found = count_rows(scan, self.records, lambda _, record: counts.update(record.target))
        found.notes.append(f"{counts[True]:,} answers are desirable, and {counts[False]:,} are not.")
        return found

    @override
    def examples(self, scan: Scan, survey: Survey, encoder: Encoder) -> Iterator[Example]:
        kept = 0
        for record, sequences in encoded(survey.records(), encoder.exchanges):
            for sequence, is_desirable in zip(sequences, record.target, strict=True):
                if answer_length(sequence):
                    kept += 1
                    group = {GROUP: np.array([prompt_digest(sequence)], np.uint64)}
                    yield dataclasses.replace(sequence, target=int(is_desirable), extras=group)
        if not kept:
            raise UsageError(f"{scan.table.name}: no answer begins within {encoder.max_length:,} tokens. Raise that.")

    @override
    def weight(self, example: Example) -> int:
        return 1

    @override
    def labelled_tokens(self, store: TokenStore) -> int:
        return sum(map(answer_length, store))

    @override
    def shown_target(self, example: Example, facts: Mapping[str, Any]) -> Any:
        return "desirable" if example.target else "undesirable"

    @override
    def column_flags(self, schema: Schema) -> dict[str, Any]:
        named = {} if schema.kind == PAIRS else super().column_flags(schema)
        return named | {"label_column": schema.extras.get(DESIRABLE)} | self.settings.resolved()


def prompt_digest(example: Example) -> int:
    return xxhash.xxh3_64_intdigest(example.input_ids[: np.argmax(example.labels != IGNORED)].tobytes())


def _verdict(row: Row, column: str) -> bool:
    if (verdict := VERDICTS.get(str(value := row.values.get(column)).strip().lower())) is None:
        raise row.error(f"{excerpt(column)} holds {excerpt(value)}. Give true for a good answer, or false.")
    return verdict


def _last_answer(row: Row, schema: Schema, tally: Tally) -> Any:
    """The label of a conversation judges what follows the user's last turn."""
    exchange = read_exchange(row, schema, tally)
    if not isinstance(exchange, Conversation):
        return exchange
    asked = max((index for index, turn in enumerate(exchange.messages) if turn["role"] == "user"), default=0)
    if not (taught := tuple(turn for turn in exchange.taught if turn > asked)):
        raise row.error("the conversation ends without an answer to judge. Fill it in, or remove the row.")
    return Conversation(exchange.messages, exchange.tools, taught)
