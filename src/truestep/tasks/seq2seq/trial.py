"""An encoder-decoder's training, and its generation at an evaluation."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from truestep.data.example import Example
from truestep.data.text.source_format import SourceFormat
from truestep.errors import UsageError, require_extra
from truestep.inference.decoding.sampling import token_set
from truestep.inference.decoding.sources import search
from truestep.kernels.dropout import token_keys
from truestep.loop.context import Context
from truestep.models.forward.dropout import plain_masks
from truestep.models.kinds import ENCODER_DECODER
from truestep.models.positions import position_limit
from truestep.tasks.causal_lm.trial import LanguageModelTrial
from truestep.tasks.classification.details import MISTAKES
from truestep.tasks.seq2seq import scores
from truestep.tasks.seq2seq.examples import references, split
from truestep.tasks.seq2seq.languages import set_languages, write_in_target_language
from truestep.tasks.seq2seq.path import EncoderDecoderPath
from truestep.tasks.seq2seq.scores import Generated

_DEFAULT_LENGTH = 128


class Seq2SeqTrial(LanguageModelTrial):
    model_kind, path_class = ENCODER_DECODER, EncoderDecoderPath
    path: EncoderDecoderPath

    def __init__(self, context: Context, *arguments: Any) -> None:
        super().__init__(context, *arguments)
        if self._has_language_codes:
            write_in_target_language(self.tokenizer, self.path.model.generation_config)

    @property
    @override
    def has_details(self) -> bool:  # type: ignore[override]
        return self.data.task.settings.predict_with_generate

    @override
    def describe_model(self, config: Any) -> None:
        if self.has_details:
            if not (self.data.eval or self.data.test):
                raise UsageError("--predict_with_generate needs evaluation data. Give --validation_file, or drop it.")
            require_extra("seq2seq", ["rouge_score", "sacrebleu"], "--predict_with_generate")
        task = self.data.task
        languages = task.settings.source_lang, task.settings.target_lang
        self._has_language_codes = not task.has_former_defaults and set_languages(self.tokenizer, *languages)
        SourceFormat(**self.data.facts["source"]).remember(self.tokenizer)

    @override
    def own_loss(self, model: Any, example: Example) -> Tensor:
        source, target = (torch.tensor(ids, device=model.device)[None] for ids in split(example))
        keys = [token_keys([example.seed ^ side], [ids.shape[1]]) for side, ids in enumerate((source, target))]
        with self.path.draws_for([source.new_tensor(own).int() for own in keys]) as draws, plain_masks(draws):
            logits = model(input_ids=source, labels=target).logits[0].float()
        return nn.functional.cross_entropy(logits, target[0], reduction="sum", label_smoothing=self.smoothing)

    @override
    def collate(self, examples: list[Any]) -> Any:
        return super().collate(examples) | {"examples": examples}

    @override
    def evaluate(self, model: nn.Module, batch: Any) -> Mapping[str, Any]:
        results = {"loss": self.loss(model, batch)}
        return {**results, "rows": self._generate(batch["examples"])} if self.has_details else results

    def _generate(self, examples: list[Example]) -> list[Generated]:
        own, model, sources = self.data.task.settings, self.path.model, [split(each)[0].tolist() for each in examples]
        usual = min(_DEFAULT_LENGTH, position_limit(model.config) or _DEFAULT_LENGTH)
        length = own.generation_max_length or own.max_target_length or usual  # with the start token, as in Trainer
        options = {"max_new_tokens": max(length - 1, 1), "synced_gpus": bool(self.engine.lockstep)}
        options["num_beams"] = own.generation_num_beams or model.generation_config.num_beams or 1
        ends = token_set(model.generation_config.eos_token_id)
        with self.check.compiler.paused(), self.path.plain():
            outputs = search(model.generate, self.context.device, sources, ends, **options)
        texts = (self.tokenizer.batch_decode(side, skip_special_tokens=True) for side in (sources, outputs))
        rows = map(Generated, *texts, map(references, examples), map(len, outputs))
        return [row for row in rows if row.references]

    @override
    def metrics(self, results: Mapping[str, Any]) -> Mapping[str, float]:
        self.last_results = results
        if not self.has_details:
            return super().metrics(results)
        self.context.notice(scores.NOTE)
        return {**super().metrics(results), **scores.text_scores(results.get("rows", ()))}

    @override
    def metric_names(self) -> list[str]:
        return [*self.loss_names(), "perplexity", *(scores.NAMES if self.has_details else ())]

    @override
    def details(self) -> dict[str, Any]:
        rows = sorted(self.last_results.get("rows", ()))
        ranked = sorted(zip(rows, scores.rouge_by_row(rows), strict=True), key=lambda pair: pair[1]["rougeL"])
        mistakes = [
            {"text": row.source, "label": row.references[0], "prediction": row.text, "rougeL": round(own["rougeL"], 2)}
            for row, own in ranked[:MISTAKES]
            if row.text not in row.references
        ]
        return {"note": scores.NOTE, "mistakes": mistakes}
