"""A reward model's rows for `truestep predict`: the reward of an answer, or of both in a pair."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from torch import Tensor

from truestep.data import columns
from truestep.data.columns import Schema
from truestep.data.example import Example
from truestep.data.readers import names
from truestep.data.readers.table import Row, Table, Tally
from truestep.data.text.encode import Encoder
from truestep.data.text.records import Completion, Record, read_exchange, read_texts
from truestep.errors import UsageError
from truestep.inference.predictor import Predictor
from truestep.inference.settings import PredictSettings
from truestep.models.kinds import CLASSIFIER
from truestep.tasks.pairs.rows import PAIRS, holds_pairs, pair_schema, read_pair
from truestep.tasks.pairs.sequences import encoded, joined
from truestep.tasks.reward import LABELS, scored_sequences
from truestep.tasks.reward.trial import RewardPath

_ROUNDING = 1e-5  # two rewards this close are a tie


class RewardPredictor(Predictor):
    model_kind, path_class = CLASSIFIER, RewardPath

    @classmethod
    def recognises(cls, config: Any) -> bool:
        return super().recognises(config) and config.id2label == LABELS

    def __init__(self, config: Any, table: Table, settings: PredictSettings, notify: Callable[[str], None]) -> None:
        if settings.label_column is not None:
            raise UsageError("A reward model is scored on a chosen and a rejected answer. Drop --label_column.")
        self.schema = _schema(table, settings.text_columns)
        self.columns = ["chosen_reward", "rejected_reward"] if self.schema.kind == PAIRS else ["reward"]

    def record(self, row: Row, tally: Tally) -> Record:
        if self.schema.kind == PAIRS:
            return Record(row, read_pair(row, self.schema, tally))
        if self.schema.kind == "documents":
            return Record(row, [Completion("", *read_texts(row, self.schema.inputs))])
        return Record(row, [read_exchange(row, self.schema, tally)])

    def examples(self, records: Iterable[Record], encoder: Encoder) -> Iterator[Example]:
        encoder.corrections = None
        return (joined(sequences) for _, sequences in encoded(records, functools.partial(scored_sequences, encoder)))

    def read(self, logits: Tensor) -> Iterator[tuple[list[Any], float]]:
        return ((rewards, rewards[0] - rewards[-1]) for rewards in logits.tolist())

    def metrics(self, values: np.ndarray) -> dict[str, float]:
        if self.schema.kind != PAIRS:
            return {}
        return {"accuracy": float(np.mean(values > _ROUNDING)), "margin": float(values.mean()), "samples": len(values)}


def _schema(table: Table, texts: tuple[str, ...]) -> Schema:
    """Pairs, a conversation, a prompt and its answer, or one text that holds both."""
    if not texts and holds_pairs(table):
        return pair_schema(table)
    if not texts or (len(texts) == 1 and columns.holds_conversations(table, texts[0])):
        prompt, answer = columns.choose_prompt(table, None, texts), columns.named(table, names.COMPLETIONS)
        if prompt and (prompt.kind == "conversations" or answer):
            return Schema(prompt.kind, prompt.inputs, answer if prompt.kind == "completions" else None, prompt.extras)
    first, *second = columns.choose_text_columns(table, texts)
    return Schema("completions", (first,), second[0]) if second else Schema("documents", (first,))
