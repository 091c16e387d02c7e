"""An embedding model's training, in which every row of the step is compared with every other."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from typing_extensions import override

from truestep.data.example import Example
from truestep.errors import UsageError
from truestep.loop.context import Context, state_of
from truestep.tasks.embedding.losses import Rows, loss_of, scores_of
from truestep.tasks.embedding.pooling import HEADLESS, Pooling, VectorPath
from truestep.tasks.inputs import Models, TaskData
from truestep.tasks.pairs.sequences import sequences_of
from truestep.tasks.trial import ModelTrial, own_output


class EmbeddingTrial(ModelTrial):
    model_kind, path_class = HEADLESS, VectorPath

    def __init__(self, context: Context, models: Models, data: TaskData) -> None:
        own = Pooling.of(models.config, models.revision, is_strict=not data.task.has_former_defaults) or Pooling()
        own = Pooling(own.modes, own.normalizes) if data.task.has_former_defaults else own
        if (similarity := own.settings.get("similarity_fn_name", "cosine")) != "cosine" and not own.normalizes:
            raise UsageError(
                f"The model compares vectors by {similarity}, and truestep trains their cosine. Choose another, "
                'or set similarity_fn_name to "cosine" in config_sentence_transformers.json of a copy.'
            )
        self._pooling = dataclasses.replace(own, max_seq_length=data.max_length)
        self._scale = data.task.settings.similarity_scale
        if any(len({example.target is None for example in examples}) > 1 for examples in data.in_use):
            raise UsageError("Some of the files have scores and some do not, so their rows cannot be compared.")
        super().__init__(context, models, data)
        assets, width = state_of(context).write_assets, self.path.model.config.get_text_config().hidden_size
        if write_model := assets.get(self.engine.name):

            def write(folder: Path) -> None:
                write_model(folder)
                self._pooling.write(folder, width)

            assets[self.engine.name] = write

    @override
    def describe_model(self, config: Any) -> None:
        self._pooling.note_in(config)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token

    @override
    def identity(self) -> Mapping[str, Any]:
        pooling = {} if self.data.task.has_former_defaults else {"the pooling": dataclasses.asdict(self._pooling)}
        return {**super().identity(), "similarity_scale": self._scale, **pooling}

    @override
    def collate(self, examples: list[Any]) -> Any:
        return super().collate(examples) | _roles(examples)

    @override
    def loss(self, model: nn.Module, batch: Any) -> Rows:
        return _rows(self.path.logits(batch), batch)

    @override
    def window_loss(self, model: nn.Module, rows: Rows) -> Tensor:
        return loss_of(rows, self._scale)

    @override
    def own_loss(self, model: Any, example: Example) -> Any:
        vectors = []
        for text in sequences_of(example):
            hidden = own_output(model, text)[0][0].float()
            places = torch.arange(len(hidden), device=hidden.device)
            vectors.append(self._pooling.vectors(hidden, places[-1:] + 1, places))
        return _rows(torch.cat(vectors), {name: each.to(model.device) for name, each in _roles([example]).items()})

    @override
    def evaluate(self, model: nn.Module, batch: Any) -> Mapping[str, Any]:
        keys = {f"{role}_keys": batch["keys"][batch[f"{role}s"]] for role in ("positive", "negative")}
        return {**self.loss(model, batch), **keys}

    @override
    def metrics(self, results: Mapping[str, Any]) -> Mapping[str, float]:
        """Scores all of the evaluation's rows as one batch."""
        return {"loss": loss_of(results, self._scale).item()} | scores_of(results)

    @override
    def metric_names(self) -> list[str]:
        assert self.data.eval is not None
        is_scored = self.data.eval[0].target is not None
        return ["loss", *(("spearman", "pearson") if is_scored else ("recall_at_1", "recall_at_10", "mrr"))]


def _roles(examples: Sequence[Example]) -> dict[str, Tensor]:
    """The indices of the anchors, positives and negatives among the examples' texts, and each text's hash."""
    texts = [sequences_of(example) for example in examples]
    places = np.concatenate([np.arange(len(own)) for own in texts])
    roles = {"anchors": places == 0, "positives": places == 1, "negatives": places > 1}
    found = {name: torch.from_numpy(np.flatnonzero(is_own)) for name, is_own in roles.items()}
    keys = [xxhash.xxh3_64_intdigest(text.input_ids.tobytes()) >> 1 for own in texts for text in own]
    scores = (
        {} if examples[0].target is None else {"scores": torch.tensor([float(each.target or 0) for each in examples])}
    )
    return found | scores | {"keys": torch.tensor(keys)}


def _rows(vectors: Tensor, roles: Mapping[str, Tensor]) -> dict[str, Tensor]:
    rows = {name: vectors.index_select(0, roles[name]) for name in ("anchors", "positives", "negatives")}
    return rows | ({"scores": roles["scores"]} if "scores" in roles else {})
