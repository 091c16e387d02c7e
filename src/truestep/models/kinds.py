"""Kinds of Hugging Face model, by their head. Imports no torch."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ModelKind:
    noun: str  # for messages
    suffix: str  # of its classes' names in transformers
    peft_type: str
    remedy: str = "Choose another model."  # where a command needs this kind, and gets another
    sized_by_labels: bool = False  # a stored head of another size is then replaced

    @property
    def auto_class(self) -> Any:
        import transformers

        return getattr(transformers, f"AutoModel{self.suffix}")

    def describes(self, config: Any) -> bool:
        return any(name.endswith(self.suffix) for name in config.architectures or ())


LANGUAGE_MODEL = ModelKind(
    "language model", "ForCausalLM", "CAUSAL_LM", "Choose a causal language model, or use `truestep predict`."
)
CLASSIFIER = ModelKind(
    "classifier", "ForSequenceClassification", "SEQ_CLS", "Train one, or use `truestep generate`.", sized_by_labels=True
)
BY_PEFT_TYPE = {kind.peft_type: kind for kind in (LANGUAGE_MODEL, CLASSIFIER)}
