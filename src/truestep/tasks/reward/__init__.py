"""A reward model: one number for a prompt with its answer, which is higher for the chosen one."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from typing_extensions import override

from truestep.config.fields import NonNegative, setting
from truestep.data import columns
from truestep.data.columns import Schema
from truestep.data.example import Example
from truestep.data.readers.table import Table, Tally, excerpt
from truestep.data.text.encode import Encoder
from truestep.data.text.messages import Conversation
from truestep.data.text.records import Completion, Record
from truestep.data.text.tokens import closes_texts
from truestep.tasks.base import Match
from truestep.tasks.classification.labels import number_in
from truestep.tasks.pairs import PairSettings, PairTask
from truestep.tasks.pairs.sequences import pair_examples
from truestep.tasks.survey import Scan, Survey

LABELS = {0: "reward"}  # the config's labels, by which `predict` recognises a reward model
_MARGIN = "margin"  # TRL's column: by how much the chosen answer should win


@dataclasses.dataclass(frozen=True, kw_only=True)
class RewardSettings(PairSettings):
    """Preferences."""

    center_rewards_coefficient: NonNegative | None = setting(
        None, "For a reward model: the weight of a term that draws the rewards towards 0, such as 0.01."
    )


class Reward(PairTask):
    name = "reward"
    settings_class = RewardSettings
    needs = "--task reward to score answers"
    trial = "truestep.tasks.reward.trial:RewardTrial"
    predictor = "truestep.tasks.reward.predictor:RewardPredictor"

    @override
    def match(self, table: Table) -> Match:
        return Match()  # its rows look like DPO's, so only --task chooses it

    @override
    def schema(self, table: Table, like: Schema | None) -> Schema:
        schema, margin = super().schema(table, like), columns.named(table, [_MARGIN])
        if margin is None or self.has_former_defaults:
            return schema
        return dataclasses.replace(schema, extras=schema.extras | {_MARGIN: margin})

    @override
    def records(self, table: Table, schema: Schema, tally: Tally) -> Iterator[Record]:
        for record in super().records(table, schema, tally):
            if column := schema.extras.get(_MARGIN):
                record.target = number_in(value := record.row.values.get(column))
                if record.target is None:
                    raise record.row.error(f"{excerpt(column)} holds {excerpt(value)}. Give a number, or 0 for none.")
            yield record

    @override
    def examples(self, scan: Scan, survey: Survey, encoder: Encoder) -> Iterator[Example]:
        pairs = pair_examples(survey.records(), functools.partial(scored_sequences, encoder), encoder)
        return (dataclasses.replace(pair, labels=None) for pair in pairs)

    @override
    def shown_target(self, example: Example, facts: Mapping[str, Any]) -> Any:
        return "the chosen one scores higher" + (f", by a margin of {example.target:g}" if example.target else "")


def scored_sequences(encoder: Encoder, records: Iterable[Record]) -> Iterator[Example]:
    """A decoder reads an exchange as in SFT. An encoder reads the prompt and the answer as a pair of texts."""
    if encoder.tokenizer.chat_template or not closes_texts(encoder.tokenizer):
        return encoder.exchanges(records)
    return encoder.texts(Record(record.row, _as_texts(record.content)) for record in records)


def _as_texts(exchange: Completion | Conversation) -> tuple[str, str]:
    if isinstance(exchange, Completion):
        return exchange.prompt, exchange.answer
    *prompt, answer = (
        " ".join(filter(None, [turn["content"], *map(str, turn.get("tool_calls", ()))])) for turn in exchange.messages
    )
    return "\n\n".join(prompt), answer
