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
# No task trains these, but a trial may put adapters on them.
_OTHERS = (
    ModelKind("token classifier", "ForTokenClassification", "TOKEN_CLS", sized_by_labels=True),
    ModelKind("sequence-to-sequence model", "ForSeq2SeqLM", "SEQ_2_SEQ_LM"),
    ModelKind("question answerer", "ForQuestionAnswering", "QUESTION_ANS"),
    ModelKind("model without a head", "", "FEATURE_EXTRACTION"),
)
BY_PEFT_TYPE = {kind.peft_type: kind for kind in (LANGUAGE_MODEL, CLASSIFIER, *_OTHERS)}


def kind_of(config: Any) -> ModelKind | None:
    """Where it is one that the tasks have."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as language_models

    if (config.architectures or [""])[0] in language_models.values():
        return LANGUAGE_MODEL
    return next((kind for kind in (LANGUAGE_MODEL, CLASSIFIER) if kind.describes(config)), None)
