"""From prompts to rollouts: by the model alone, in turns with its tools, or by the user's own function."""

import copy
import itertools
import math
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import transformers

from truestep.data.batching.seeds import seed_generators, seed_of
from truestep.data.example import Example
from truestep.data.text.chat import ChatFormat
from truestep.engines.agreement import failing_together
from truestep.errors import TrialError
from truestep.inference.decoding.sampling import Request, Sampler
from truestep.inference.text import TextFormat
from truestep.models.loading import vocabulary_size
from truestep.patching import patched
from truestep.tasks.rollouts.functions import described, load_function
from truestep.tasks.rollouts.prompts import row_of
from truestep.tasks.rollouts.rollout import Rollout
from truestep.tasks.rollouts.tools import Toolbox, read_turn
from truestep.tasks.sampling import SamplingPolicy
from truestep.tasks.trial import ModelTrial

_GIVEN = ("prompt_ids", "completion_ids", "logprobs")  # by every rollout_func


def trainer_state(trial: ModelTrial) -> Any:
    """What TRL tells a user's function of the run."""
    return transformers.TrainerState(global_step=trial.context.step, max_steps=trial.context.total_steps or 0)


class Drawer:
    def __init__(self, trial: ModelTrial, settings: Any) -> None:
        self._trial, self._settings, self._ranks = trial, settings, trial.context.distributed
        model, tokenizer = trial.path.model, trial.tokenizer
        self.policy = SamplingPolicy(trial, trial.longest_sequence(), gathers=settings.ds3_gather_for_generation)
        stop = list(filter(None, [ChatFormat(tokenizer).end_text if trial.data.prompts_as_turns else ""]))
        self._text = TextFormat(tokenizer, model.config, settings.max_completion_length, stop=stop, continues=False)
        self._sampler = Sampler(
            self._text.end_tokens(model.generation_config) | frozenset(trial.data.end_tokens),
            settings.temperature,
            settings.top_k,
            settings.top_p,
            keeps_draws=True,
            watch=(lambda request, _: self._read(request.tokens)[1]) if stop else None,
        )
        tools = [load_function(name, "--tools") for name in settings.tools or ()]
        self.toolbox = Toolbox(tools, tokenizer, settings.function_timeout) if tools else None
        name = getattr(settings, "rollout_func", None)
        self._function = name and load_function(name, "--rollout_func")

    def draw(self, prompts: Sequence[Example], samples: int, step: int) -> list[Rollout]:
        """So many rollouts of each of this rank's prompts. Every rank must call it."""
        rollouts, seed = [], self._trial.context.recipe.seed
        for example in prompts:
            row, ids = int(example.target or 0), example.input_ids.tolist()
            key = seed_of(seed, step, row, *ids)
            rollouts += [Rollout(seed_of(key, n), row, n, *row_of(example), ids) for n in range(samples)]
        # Only the sampler's own rules choose a token, and none that is stored with the model.
        with patched(self._trial.path.model, "generation_config", transformers.GenerationConfig()), self.policy.ready():
            if self._function:
                with failing_together(self._ranks):
                    self._draw_by(self._function, rollouts, samples)
            else:
                self._draw_in_turns(rollouts)
        return rollouts

    def _draw_in_turns(self, rollouts: list[Rollout]) -> None:
        for turn in itertools.count():
            requests = [
                self._request(seed_of(each.key, turn), each.prompt_ids, each.completion_ids) for each in rollouts
            ]
            self.policy.complete(requests, self._sampler)
            for rollout, request in zip(rollouts, requests, strict=True):
                self._add_turn(rollout, request.tokens, [True] * len(request.tokens))
                rollout.sampled += [each.log_probability for each in request.draws]
                rollout.floors += [each.floor for each in request.draws]
                rollout.log_masses += [each.log_mass for each in request.draws]
                rollout.entropy = (rollout.entropy or 0.0) + sum(each.entropy for each in request.draws)
            if self.toolbox is None or turn == self._settings.max_tool_calling_iterations:
                return
            with failing_together(self._ranks):
                rollouts = self._answer_calls(self.toolbox, rollouts)
            if not self._ranks.max([len(rollouts)])[0]:
                return

    def _request(self, key: int, prompt: list[int], so_far: list[int]) -> Request:
        room = min(self._settings.max_completion_length, self._trial.data.max_length - len(prompt)) - len(so_far)
        return Request(key, prompt + so_far, room)

    def _read(self, tokens: list[int]) -> tuple[str, bool]:
        """A turn's text, and whether it has ended."""
        text, has_stop_text = self._text.completion(Request(0, [], 0, tokens=tokens), self._sampler.end_tokens)
        return text, has_stop_text or tokens[-1] in self._sampler.end_tokens

    def _add_turn(self, rollout: Rollout, tokens: list[int], is_drawn: list[bool]) -> None:
        text, has_ended = self._read(tokens)
        rollout.completion_ids += tokens
        rollout.is_drawn += is_drawn
        rollout.is_truncated = not has_ended
        if isinstance(rollout.prompt, str):
            rollout.completion = text
        else:
            turn = read_turn(text) if self.toolbox and has_ended else {"role": "assistant", "content": text}
            rollout.completion = [*(rollout.completion or []), turn]

    def _answer_calls(self, toolbox: Toolbox, rollouts: list[Rollout]) -> list[Rollout]:
        """Returns the rollouts that go on: they have called a tool, and have room for its result and more."""
        calling: list[Any] = [each for each in rollouts if "tool_calls" in each.completion[-1]]
        going_on = []
        for rollout, results in zip(calling, toolbox.results([each.completion[-1] for each in calling]), strict=True):
            ids = toolbox.ids_after(rollout.completion[-1], results)
            if ids is not None and self._request(0, rollout.prompt_ids, rollout.completion_ids + ids).limit > 0:
                rollout.completion += results
                rollout.completion_ids += ids
                rollout.is_drawn += [False] * len(ids)
                going_on.append(rollout)
            else:
                rollout.is_truncated = True
        return going_on

    def _draw_by(self, function: Callable[..., Any], rollouts: list[Rollout], samples: int) -> None:
        if not rollouts:
            return
        trial, turns = self._trial, itertools.count()

        def generate(prompt_ids: Sequence[Sequence[int] | None]) -> dict[str, Any]:
            """Has a place for each prompt, so that its noise is the same on every layout. None skips one."""
            turn, rows = next(turns), zip(rollouts, prompt_ids, strict=True)
            requests = [ids and self._request(seed_of(each.key, turn), list(ids), []) for each, ids in rows]
            self.policy.complete([each for each in requests if each and each.limit > 0], self._sampler)
            tokens = [each.tokens if each else [] for each in requests]
            logprobs = [[draw.log_probability for draw in each.draws] if each else [] for each in requests]
            return dict(zip(_GIVEN, (list(prompt_ids), tokens, logprobs), strict=True))

        trainer = types.SimpleNamespace(
            model=trial.engine.model,
            processing_class=trial.tokenizer,
            args=self._settings,
            state=trainer_state(trial),
            num_generations=samples,
            prompt_ids=[list(each.prompt_ids) for each in rollouts],
            generate=generate,
        )
        seed_generators(rollouts[0].key, device=self._ranks.device)
        try:
            output = function(copy.deepcopy([each.prompt for each in rollouts]), trainer)
        except Exception as error:
            raise TrialError(f"--rollout_func raised {described(error)}.") from error
        if not isinstance(output, Mapping) or not output.keys() >= set(_GIVEN):
            raise TrialError(f"--rollout_func must return a mapping with the keys {', '.join(_GIVEN)}.")
        for name, values in output.items():
            if isinstance(values, list) and len(values) != len(rollouts):
                raise TrialError(f"--rollout_func got {len(rollouts)} prompts, and returned {len(values)} of {name}.")
        for index, rollout in enumerate(rollouts):
            self._take(
                rollout, {name: each[index] if isinstance(each, list) else each for name, each in output.items()}
            )

    def _take(self, rollout: Rollout, given: dict[str, Any]) -> None:
        prompt, completion, logprobs = (given.pop(name) for name in _GIVEN)
        mask, vocabulary = given.pop("env_mask", None), vocabulary_size(self._trial.path.model.config)
        try:
            prompt, completion = (np.asarray(ids).astype(int, casting="safe").tolist() for ids in (prompt, completion))
            is_drawn = [True] * len(completion) if mask is None else [bool(each) for each in mask]
            scores = [] if logprobs is None else zip(logprobs, is_drawn, strict=True)
            sampled = [float(score) for score, drawn in scores if drawn]
            is_sound = len(is_drawn) == len(completion) and all(map(math.isfinite, sampled))
            is_sound &= all(0 <= token < vocabulary for token in prompt + completion)
        except (TypeError, ValueError):
            is_sound = False
        if not is_sound or len(prompt) + len(completion) > self._trial.data.max_length:
            raise TrialError(
                f"--rollout_func returned an unusable rollout for row {rollout.row}. It needs the model's token ids "
                f"in prompt_ids and in completion_ids, at most {self._trial.data.max_length:,} together, and for each "
                "of the completion's a finite value in logprobs and in env_mask, unless those are None."
            )
        rollout.prompt_ids, rollout.sampled = prompt, sampled
        rollout.columns |= given
        self._add_turn(rollout, completion, is_drawn)
