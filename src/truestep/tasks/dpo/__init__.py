"""Direct preference optimisation and its relatives: a language model learns to favour the chosen answer."""

import dataclasses
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import pydantic
from typing_extensions import override

from truestep.config.fields import LocalPath, NonNegative, Positive, setting
from truestep.data.columns import Schema
from truestep.data.example import Example
from truestep.data.readers.table import Table
from truestep.data.store.token_store import TokenStore
from truestep.data.text.encode import Encoder
from truestep.errors import UsageError
from truestep.tasks.base import Certainty, Match
from truestep.tasks.pairs import PairSettings, PairTask
from truestep.tasks.pairs.rows import holds_pairs
from truestep.tasks.pairs.sequences import answer_length, pair_examples, sequences_of
from truestep.tasks.survey import Scan, Survey

LossType = Literal[
    "sigmoid", "ipo", "hinge", "orpo", "simpo", "sft", "sigmoid_norm", "robust", "exo_pair", "udpo", "nca_pair",
    "bco_pair", "sppo_hard", "apo_zero", "apo_down", "discopop",
]  # fmt: skip
_WITHOUT_REFERENCE = ("orpo", "simpo")
# The settings that only some losses read: those losses, and the default.
_OF_SOME = {
    "simpo_gamma": (("simpo",), 0.5),
    "label_smoothing": (("robust", "exo_pair", "udpo"), 0.0),
    "discopop_tau": (("discopop",), 0.05),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DpoSettings(PairSettings):
    """Preferences."""

    loss_type: tuple[LossType, ...] | None = setting(
        None, "The loss on a pair, or several to add up. orpo and simpo need no reference. Default: sigmoid, DPO's."
    )
    loss_weights: tuple[NonNegative, ...] | None = setting(None, "One for each --loss_type. Default: all 1.")
    beta: Positive | None = setting(None, "The rewards' scale, or in orpo the odds ratio's weight. Default: 0.1.")
    simpo_gamma: NonNegative | None = setting(None, "The margin that simpo aims for. Default: 0.5.")
    label_smoothing: Annotated[float, pydantic.Field(ge=0, lt=0.5)] | None = setting(
        None, "For robust, exo_pair and udpo: the share of pairs that are taken to be the wrong way round. Default: 0."
    )
    discopop_tau: Positive | None = setting(None, "The temperature in discopop. Default: 0.05.")
    ref_model: LocalPath | None = setting(
        None, "The reference: a model or an adapter. Default: the model that the run starts from."
    )

    @property
    def losses(self) -> tuple[str, ...]:
        return self.loss_type or ("sigmoid",)

    @override
    def _check(self) -> None:
        if alone := next((each for each in self.losses if each in _WITHOUT_REFERENCE), None):
            if self.ref_model:
                raise UsageError(f"--loss_type {alone} has no reference. Drop --ref_model.")
            if set(self.losses) - {alone, "sft"}:
                raise UsageError(f"--loss_type {alone} has no reference, and so goes with no other loss but sft.")
        if self.loss_weights and len(self.loss_weights) != len(self.losses):
            counts = f"{len(self.loss_weights)} values for {len(self.losses)} of --loss_type"
            raise UsageError(f"--loss_weights has {counts}. Give one for each.")
        for name, (losses, _) in _OF_SOME.items():
            if getattr(self, name) is not None and set(losses).isdisjoint(self.losses):
                raise UsageError(f"--{name} needs --loss_type {' or '.join(losses)}. Give that, or drop it.")
        if "exo_pair" in self.losses and not self.label_smoothing:
            raise UsageError("--loss_type exo_pair needs --label_smoothing above 0, such as 0.001.")

    def resolved(self) -> dict[str, Any]:
        """The loss's settings with their defaults. The fields lack those, or other tasks would record them."""
        own = {"loss_type": self.losses[0] if len(self.losses) == 1 else list(self.losses), "beta": self.beta or 0.1}
        for name, (losses, default) in _OF_SOME.items():
            if not set(losses).isdisjoint(self.losses):
                own[name] = default if getattr(self, name) is None else getattr(self, name)
        return own | ({"loss_weights": list(self.loss_weights)} if self.loss_weights else {})


class Dpo(PairTask):
    name = "dpo"
    needs = "--chosen_column and --rejected_column for preferences"
    settings_class = DpoSettings
    needs_decoder = takes_images = True
    learning_rate = 1e-6  # TRL's default
    trial = "truestep.tasks.dpo.trial:DpoTrial"

    @override
    def needs_reference(self, *, trains: bool = True) -> bool:
        return set(self.settings.losses).isdisjoint(_WITHOUT_REFERENCE)

    @override
    def match(self, table: Table) -> Match:
        is_stated = self.settings.chosen_column or self.settings.rejected_column
        return Match(Certainty.SURE, "preferences") if is_stated or holds_pairs(table) else Match()

    @override
    def examples(self, scan: Scan, survey: Survey, encoder: Encoder) -> Iterator[Example]:
        return pair_examples(survey.records(), encoder.exchanges, encoder)

    @override
    def labelled_tokens(self, store: TokenStore) -> int:
        return sum(answer_length(sequence) for pair in store for sequence in sequences_of(pair))

    @override
    def column_flags(self, schema: Schema) -> dict[str, Any]:
        return super().column_flags(schema) | self.settings.resolved()
