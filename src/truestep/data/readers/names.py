"""The column names that data sets commonly use, in folded form."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GlueTask:
    layouts: tuple[tuple[str, ...], ...]  # text columns, then the label's: on the Hub, and in the original files
    classes: tuple[str, ...] | None  # None for regression


_PAIR = ("sentence1", "sentence2", "label")
_ENTAILMENT = ("entailment", "not_entailment")
GLUE = {
    "cola": GlueTask((("sentence", "label"), ("3", "1")), ("unacceptable", "acceptable")),
    "sst2": GlueTask((("sentence", "label"),), ("negative", "positive")),
    "mrpc": GlueTask((_PAIR, ("#1 string", "#2 string", "quality")), ("not_equivalent", "equivalent")),
    "qqp": GlueTask(
        (("question1", "question2", "label"), ("question1", "question2", "is_duplicate")),
        ("not_duplicate", "duplicate"),
    ),
    "stsb": GlueTask((_PAIR, ("sentence1", "sentence2", "score")), None),
    "mnli": GlueTask(
        (("premise", "hypothesis", "label"), ("sentence1", "sentence2", "gold_label")),
        ("entailment", "neutral", "contradiction"),
    ),
    "qnli": GlueTask((("question", "sentence", "label"),), _ENTAILMENT),
    "rte": GlueTask((_PAIR,), _ENTAILMENT),
    "wnli": GlueTask((_PAIR,), ("not_entailment", "entailment")),
}

TEXTS = ("text", "sentence", "content", "document", "review", "tweet", "comment", "message", "utterance", "body")
TEXT_PAIRS = (
    ("sentence1", "sentence2"),
    ("#1 string", "#2 string"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("text", "text_pair"),
)
SURE_LABELS = ("label", "labels", "gold_label")
LABELS = (*SURE_LABELS, "class", "category", "target", "sentiment", "intent", "quality", "is_duplicate", "score")
PROMPTS = ("prompt", "instruction", "question", "problem", "query", "input")
COMPLETIONS = ("completion", "output", "response", "answer", "solution")
CONTEXTS = ("input", "context")  # Alpaca's and Dolly's second part of an instruction
CONVERSATIONS = ("messages", "conversations", "conversation")
METADATA = ("id", "idx", "index", "url", "source", "meta", "metadata", "timestamp", "date", "title")

KNOWN = frozenset(
    (*TEXTS, *LABELS, *PROMPTS, *COMPLETIONS, *CONTEXTS, *CONVERSATIONS, "id", "idx", "input_ids")
) | frozenset(name for pair in TEXT_PAIRS for name in pair)
