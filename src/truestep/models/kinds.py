"""Kinds of Hugging Face model, by their head. Imports no torch."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ModelKind:
    noun: str  # for messages
    suffix: str  # of its Auto class's name in transformers, and mostly of its models' names
    peft_type: str
    remedy: str = "Choose another model."  # where a command needs this kind, and gets another
    sized_by_labels: bool = False  # a stored head of another size is then replaced

    @property
    def auto_class(self) -> Any:
        import transformers

        return getattr(transformers, f"AutoModel{self.suffix}")

    def describes(self, config: Any) -> bool:
        writes = self == ENCODER_DECODER and config.is_encoder_decoder
        endings = ("ForConditionalGeneration", "MTModel", "WithLMHeadModel") if writes else self.suffix
        return any(name.endswith(endings) for name in config.architectures or ())


LANGUAGE_MODEL = ModelKind(
    "language model", "ForCausalLM", "CAUSAL_LM", "Choose a causal language model, or use `truestep predict`."
)
CLASSIFIER = ModelKind(
    "classifier", "ForSequenceClassification", "SEQ_CLS", "Train one, or use `truestep generate`.", sized_by_labels=True
)
TAGGER = ModelKind("token classifier", "ForTokenClassification", "TOKEN_CLS", "Train one.", sized_by_labels=True)
ENCODER_DECODER = ModelKind("sequence-to-sequence model", "ForSeq2SeqLM", "SEQ_2_SEQ_LM")
# No task trains these, but a trial may put adapters on them.
_OTHERS = (
    ModelKind("question answerer", "ForQuestionAnswering", "QUESTION_ANS"),
    ModelKind("model without a head", "", "FEATURE_EXTRACTION"),
)
BY_PEFT_TYPE = {kind.peft_type: kind for kind in (LANGUAGE_MODEL, CLASSIFIER, TAGGER, ENCODER_DECODER, *_OTHERS)}


def kind_of(config: Any) -> ModelKind | None:
    """The model's kind, if it is a language model or a classifier."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as language_models

    if (config.architectures or [""])[0] in language_models.values():
        return LANGUAGE_MODEL
    return next((kind for kind in (LANGUAGE_MODEL, CLASSIFIER) if kind.describes(config)), None)
