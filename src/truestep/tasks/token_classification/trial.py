"""A tagger's training."""

import collections
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from typing_extensions import override

from truestep.data.example import GROUP, IGNORED, Example
from truestep.models.kinds import TAGGER
from truestep.tasks.classification.details import MISTAKES
from truestep.tasks.classification.trial import LabelTrial
from truestep.tasks.token_classification.path import WordPath
from truestep.tasks.token_classification.tags import TagSet
from truestep.tasks.token_classification.windows import FIRST_WORD
from truestep.tasks.trial import own_logits


class TaggedWindow(NamedTuple):
    sentence: int
    first_word: int
    true: list[int]
    predicted: list[int]


class TaggingTrial(LabelTrial):
    model_kind, path_class = TAGGER, WordPath

    @override
    def describe_model(self, config: Any) -> None:
        self.tags = TagSet(self.data.facts["names"])
        if self.data.eval or self.data.test:
            self.tags.require_library("The entities' F1")
        super().describe_model(config)

    @override
    def own_loss(self, model: Any, example: Example) -> Tensor:
        logits = own_logits(model, example)
        labels = logits.new_tensor(example.labels).long()
        return nn.functional.cross_entropy(logits, labels, reduction="sum", label_smoothing=self.smoothing)

    @override
    def collate(self, examples: list[Any]) -> Any:
        places = [(*_place(example), self.weight(example)) for example in examples]
        return super().collate(examples) | {"places": places}

    @override
    def evaluate(self, model: nn.Module, batch: Any) -> Mapping[str, Any]:
        logits, targets, counts = self.path.logits(batch), batch["targets"], [place[2] for place in batch["places"]]
        sides = zip(batch["places"], targets.cpu().split(counts), logits.argmax(-1).cpu().split(counts), strict=True)
        windows = [TaggedWindow(own[0], own[1], true.tolist(), predicted.tolist()) for own, true, predicted in sides]
        return {"loss": self._summed_loss(logits, targets), "windows": windows}

    @override
    def metrics(self, results: Mapping[str, Any]) -> Mapping[str, float]:
        self.last_results, self._last_examples = results, self.eval_data()
        self.context.notice(self.tags.note)
        return self.tags.scores(*_sentences(results["windows"]))

    @override
    def metric_names(self) -> list[str]:
        return [*self.loss_names(), *self.tags.scores([[0, 1]], [[0, 1]])]

    @override
    def details(self) -> dict[str, Any]:
        report = self.tags.by_class(*_sentences(windows := sorted(self.last_results["windows"])))
        classes = [
            {"name": name, "f1": float(own["f1-score"]), "support": int(own["support"])}
            | {figure: float(own[figure]) for figure in ("precision", "recall")}
            for name, own in report.items()
            if isinstance(own, dict) and not name.endswith(" avg")
        ]
        by_errors = sorted(windows, key=lambda own: -sum(a != b for a, b in zip(own.true, own.predicted, strict=True)))
        wrong = {own[:2]: own for own in by_errors if own.true != own.predicted}
        worst = dict(itertools.islice(wrong.items(), MISTAKES))
        found = {place: example for example in self._last_examples if (place := _place(example)) in worst}
        mistakes = [self._mistake(found[place], window) for place, window in worst.items()]
        return {"note": self.tags.note, "classes": classes, "mistakes": mistakes}

    def _mistake(self, example: Example, window: TaggedWindow) -> dict[str, str]:
        """Describes a wrong window by the entities that only its labels have, or only its predictions."""
        frame, ids = set(self.tokenizer.all_special_ids) - {self.tokenizer.unk_token_id}, example.input_ids.tolist()
        bounds = [*np.flatnonzero(example.labels != IGNORED), len(ids)]

        def text(start: int, stop: int) -> str:
            return self.tokenizer.decode([token for token in ids[bounds[start] : bounds[stop]] if token not in frame])

        def only(own: list[int], other: list[int]) -> str:
            shared = set(self.tags.entities(other))
            entities = (entity for entity in self.tags.entities(own) if entity not in shared)
            return "; ".join(f"{text(start, stop).strip()} ({kind})" for kind, start, stop in entities)

        true, predicted = window.true, window.predicted
        return {"text": text(0, len(true)), "label": only(true, predicted), "prediction": only(predicted, true)}


def _place(example: Example) -> tuple[int, int]:
    return int(example.extras[GROUP][0]), int(example.extras[FIRST_WORD][0])


def _sentences(windows: Iterable[TaggedWindow]) -> tuple[list[list[int]], list[list[int]]]:
    """The true and the predicted tags, joined again, as an entity may lie in two windows, and these on two ranks."""
    true, predicted = (collections.defaultdict[tuple[int, int], list[int]](list) for _ in range(2))
    for _, copies in itertools.groupby(sorted(windows), key=lambda window: window[:2]):
        for copy, window in enumerate(copies):  # the data may repeat a sentence
            true[window.sentence, copy] += window.true
            predicted[window.sentence, copy] += window.predicted
    return list(true.values()), list(predicted.values())
