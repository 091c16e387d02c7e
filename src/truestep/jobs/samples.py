"""`--sample_prompts`: greedy completions at each evaluation, on any engine."""

from collections.abc import Mapping
from typing import Any

from typing_extensions import override

from truestep.checkpoint.files import read_json_lines, write_json_lines
from truestep.data.readers.files import open_table
from truestep.data.readers.table import empty, excerpt
from truestep.data.text.image_rows import image_stamps
from truestep.errors import UsageError
from truestep.inference.decoding.sampling import Request, Sampler
from truestep.inference.text import TextFormat
from truestep.loop.callbacks import Callback
from truestep.loop.context import Context, state_of
from truestep.loop.record.own_files import SAMPLES
from truestep.tasks.sampling import SamplingPolicy
from truestep.tasks.trial import ModelTrial

_NEW_TOKENS = 128
_SLOTS = 8
_SHOWN = 2


class Samples(Callback):
    def __init__(self, path: str, trial: ModelTrial, context: Context) -> None:
        if not trial.path.model.can_generate():
            raise UsageError(
                f"--sample_prompts is for language models, and this is a {trial.model_kind.noun}. Drop it."
            )
        if trial.data.train is None:
            raise UsageError("--sample_prompts is for training. For a finished model, use `truestep generate`.")
        if trial.data.eval is None:
            raise UsageError(
                "--sample_prompts are completed at each evaluation, and there is none. Give --validation_file."
            )
        state_of(context).folder.will_write.append(SAMPLES)
        self._runtime = state_of(context).runtime
        model, table = trial.path.model, open_table(path)
        images = trial.data.images if trial.data.images and image_stamps(table) else None
        self._text = TextFormat(trial.tokenizer, model.config, _NEW_TOKENS, images=images)
        schema, tally = self._text.schema(table), table.new_tally()
        self._prompts = [self._text.request(index, row, schema, tally) for index, row in enumerate(table)]
        if not self._prompts:
            raise empty(path)
        for note in tally.notes():
            context.notice(f"{path}: {note}")
        stored = model.generation_config
        self._sampler = Sampler(self._text.end_tokens(stored), repetition_penalty=stored.repetition_penalty or 1.0)
        capacity = max(prompt.length + prompt.limit for prompt in self._prompts)
        self._policy = SamplingPolicy(trial, capacity, gathers=False, most_slots=_SLOTS)
        self._policy.images = images

    @override
    def on_evaluation(self, context: Context, metrics: Mapping[str, Any]) -> None:
        with self._runtime.compiler.paused():
            completions = self._complete()
        lines = [
            {"step": context.step, "row": prompt.source.values, "completion": completions[prompt.index]}
            for prompt in self._prompts
        ]
        for line in lines[:_SHOWN]:
            state_of(context).display.line(f"step {context.step}  sample {excerpt(line['completion'], 100)}")
        state_of(context).folder.on_chief(lambda: _append(context, lines))

    def _complete(self) -> dict[int, str]:
        ranks = self._runtime.ranks
        prompts = ranks.mesh.data.share(self._prompts)
        requests = [Request(each.index, each.prompt, each.limit, images=each.images) for each in prompts]
        with self._policy.ready():
            self._policy.complete(requests, self._sampler)
        own = {request.index: self._text.completion(request, self._sampler.end_tokens)[0] for request in requests}
        return {index: text for theirs in ranks.mesh.data.allgather(own) for index, text in theirs.items()}


def _append(context: Context, lines: list[dict[str, Any]]) -> None:
    """A resumed run may repeat steps, whose earlier samples are then dropped."""
    path = context.output_dir / SAMPLES
    write_json_lines(path, [line for line in read_json_lines(path) if line["step"] < context.step] + lines)
