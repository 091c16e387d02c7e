"""A classifier's logits for many rows, packed without padding, and what they mean."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from truestep.data.example import Example
from truestep.inference.engine import InferenceEngine
from truestep.loop.steps.windows import to_device
from truestep.models.paths import ForwardPath
from truestep.models.probe import choose_path

# A CPU is fastest while a batch's activations stay in its cache.
_BATCH_TOKENS = {"cpu": 1024, "cuda": 32768}


class Classifier:
    """Use it inside the engine's `_compiled_blocks`."""

    def __init__(
        self, engine: InferenceEngine, max_length: int, batch_size: int | None, notify: Callable[[str], None]
    ) -> None:
        model, self._device, self._batch_size = engine.module, engine.device, batch_size
        pad_id = getattr(model.config.get_text_config(), "pad_token_id", None)
        self._path = ForwardPath(model, pad_id or 0, max_length)
        with engine._compiler.paused():
            notices = choose_path(
                self._path, lambda run: run(), self._device, model.dtype, classifier=True, packing=True
            )
        for notice in notices + self._path.fit_attention(engine._compiler, self._device, model.dtype):
            notify(notice)
        self.batch_tokens = _BATCH_TOKENS[self._device.type]

    def batches(self, examples: Sequence[Example]) -> Iterator[list[int]]:
        """Indices, by length: rows of one length share an attention call, or need no padding."""
        batch: list[int] = []
        tokens = 0
        for index in sorted(range(len(examples)), key=lambda index: len(examples[index].input_ids)):
            length = len(examples[index].input_ids)
            tokens = tokens + length if self._path.shape.packed else (len(batch) + 1) * length
            if batch and (tokens > self.batch_tokens or len(batch) == self._batch_size):
                yield batch
                batch, tokens = [], length
            batch.append(index)
        yield batch

    def logits(self, examples: Sequence[Example]) -> Tensor:
        """[examples, classes], on the CPU."""
        return self._path.class_logits(to_device(self._path.collate(examples), self._device)).float().cpu()


class Meaning:
    """How a model's config says its logits are to be read."""

    def __init__(self, config: Any) -> None:
        self.names = [str(name) for _, name in sorted(config.id2label.items())]
        self.is_multi_label = config.problem_type == "multi_label_classification"
        self.is_regression = config.problem_type == "regression" or (len(self.names) == 1 and not self.is_multi_label)
        scores = ["scores"] if self.is_multi_label else ["score", "scores"]
        self.columns = ["prediction", *([] if self.is_regression else scores)]

    def read(self, logits: Tensor) -> Iterator[tuple[list[Any], float]]:
        """For each row, the values of `columns`, and the number that metrics compare."""
        if self.is_regression:
            yield from (([row[0] if len(row) == 1 else row], row[0]) for row in logits.tolist())
            return
        probabilities = logits.double().sigmoid() if self.is_multi_label else logits.double().softmax(-1)
        rows = torch.round(probabilities, decimals=8).tolist()
        for row, best in zip(rows, logits.argmax(-1).tolist(), strict=True):
            scores = dict(zip(self.names, row, strict=True))
            if self.is_multi_label:
                yield [[name for name, score in scores.items() if score > 0.5], scores], best
            else:
                yield [self.names[best], row[best], scores], best
