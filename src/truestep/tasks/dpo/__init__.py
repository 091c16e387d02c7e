"""Direct preference optimisation and its relatives: a language model learns to favour the chosen answer."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal

from typing_extensions import override

from truestep.config.fields import LocalPath, NonNegative, Positive, setting
from truestep.data.columns import Schema
from truestep.data.example import Example
from truestep.data.readers.table import Table
from truestep.data.store.token_store import TokenStore
from truestep.data.text.encode import Encoder
from truestep.errors import UsageError
from truestep.tasks.base import Certainty, Match
from truestep.tasks.mismatches import mismatch_of_language_model
from truestep.tasks.pairs import PairSettings, PairTask
from truestep.tasks.pairs.rows import holds_pairs
from truestep.tasks.pairs.sequences import answer_length, pair_examples, sequences_of
from truestep.tasks.survey import Scan, Survey

_WITHOUT_REFERENCE = ("orpo", "simpo")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DpoSettings(PairSettings):
    """Preferences."""

    loss_type: Literal["sigmoid", "ipo", "hinge", "orpo", "simpo"] | None = setting(
        None, "The loss on a pair. orpo and simpo need no reference. Default: sigmoid, which is DPO's."
    )
    beta: Positive | None = setting(None, "The rewards' scale, or in orpo the odds ratio's weight. Default: 0.1.")
    simpo_gamma: NonNegative | None = setting(None, "The margin that simpo aims for. Default: 0.5.")
    ref_model: LocalPath | None = setting(
        None, "The reference: a model or an adapter. Default: the model that the run starts from."
    )

    @override
    def _check(self) -> None:
        if self.ref_model and self.loss_type in _WITHOUT_REFERENCE:
            raise UsageError(f"--loss_type {self.loss_type} has no reference. Drop --ref_model.")
        if self.simpo_gamma is not None and self.loss_type != "simpo":
            raise UsageError("--simpo_gamma needs --loss_type simpo. Give that, or drop it.")

    def resolved(self) -> dict[str, Any]:
        """The loss's settings with their defaults. The fields lack those, or other tasks would record them."""
        own = {"loss_type": self.loss_type or "sigmoid", "beta": self.beta or 0.1}
        gamma = 0.5 if self.simpo_gamma is None else self.simpo_gamma
        return own | {"simpo_gamma": gamma} if self.loss_type == "simpo" else own


class Dpo(PairTask):
    name = "dpo"
    needs = "--chosen_column and --rejected_column for preferences"
    settings_class = DpoSettings
    learning_rate = 1e-6  # TRL's default
    trial = "truestep.tasks.dpo.trial:DpoTrial"

    @override
    def needs_reference(self) -> bool:
        return self.settings.loss_type not in _WITHOUT_REFERENCE

    @override
    def match(self, table: Table) -> Match:
        is_stated = self.settings.chosen_column or self.settings.rejected_column
        return Match(Certainty.SURE, "preferences") if is_stated or holds_pairs(table) else Match()

    @override
    def survey(self, scan: Scan) -> Survey:
        scan.table.notes.extend(self.refuse_unless_named(scan.table, mismatch_of_language_model(scan)))
        return super().survey(scan)

    @override
    def examples(self, scan: Scan, survey: Survey, encoder: Encoder) -> Iterator[Example]:
        return pair_examples(survey.records(), encoder.exchanges, encoder)

    @override
    def labelled_tokens(self, store: TokenStore) -> int:
        return sum(answer_length(sequence) for pair in store for sequence in sequences_of(pair))

    @override
    def column_flags(self, schema: Schema) -> dict[str, Any]:
        return super().column_flags(schema) | self.settings.resolved()
