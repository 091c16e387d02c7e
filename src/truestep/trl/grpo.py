"""TRL's GRPOTrainer, on the built-in rollouts and their loss."""

import dataclasses
import functools
import inspect
import json
import math
import statistics
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import trl
from torch import nn
from trl.chat_template_utils import parse_response
from typing_extensions import override

from truestep import hf
from truestep.checkpoint.engine_state import base_of
from truestep.data.batching.window import Window
from truestep.data.example import Example
from truestep.errors import UsageError
from truestep.hf.order import Order
from truestep.loop.means import means_by_name
from truestep.loop.steps.examples import is_stream
from truestep.loop.steps.planned import StepOptions
from truestep.models.positions import position_limit
from truestep.patching import patched
from truestep.tasks.grpo import Grpo
from truestep.tasks.grpo.trial import GrpoTrial
from truestep.tasks.rollouts.prompts import prompt_example
from truestep.tasks.rollouts.rollout import Rollout, summary
from truestep.trl import internals
from truestep.trl.trainer import TaskTrainer
from truestep.trl.trial import TrlTrial


@dataclasses.dataclass(frozen=True, kw_only=True)
class PromptWithObjects(Example):
    objects: dict[str, Any]  # the row's values that JSON cannot hold, such as dates


class TrlGrpoTrial(TrlTrial, GrpoTrial):
    measures_tokens = False  # the sampler knows the entropy

    def __init__(self, *arguments: Any) -> None:
        self._unlogged: list[Rollout] = []
        super().__init__(*arguments)
        self.cuts_off &= self.trainer.args.use_vllm  # only then has TRL's loss the sampler's top_k and top_p
        if toolbox := self.drawer.toolbox:  # TRL has its own template for results, and passes it chat_template_kwargs
            toolbox.ids_after = lambda turn, results: internals.tool_result_ids(self.trainer, results)  # type: ignore[method-assign]

    @override
    def prepare(self, examples: list[Any]) -> list[Any]:
        self._started, self._objects = time.perf_counter(), {int(each.target): each.objects for each in examples}
        return super().prepare(examples)

    @override
    def score(self, rollouts: list[Rollout]) -> None:
        for rollout in rollouts:
            rollout.columns = rollout.columns | self._objects[rollout.row]
        super().score(rollouts)

    @override
    def compare(self, rollouts: list[Rollout]) -> None:
        super().compare(rollouts)
        self._unlogged += rollouts

    @override
    def tokens_in(self, window: Window) -> int:
        return sum(len(each.prompt_ids) + len(each.completion_ids) for each in self._unlogged)

    @override
    def logs(self, own: Mapping[str, float]) -> dict[str, float]:
        rollouts, self._unlogged = self._unlogged, []
        logs = {name: own[name] for name in ("entropy", "kl") if name in own}
        if "clip_ratio" in own:  # a step. All of it counts as one batch, so its extremes are its means
            low, high = own["clip_ratio_low"], own["clip_ratio"] - own["clip_ratio_low"]
            ratios = {"low_mean": low, "low_min": low, "high_mean": high, "high_max": high, "region_mean": low + high}
            logs |= {f"clip_ratio/{name}": value for name, value in ratios.items()}
            logs["step_time"] = time.perf_counter() - self._started
        return logs | (self._logs_of(rollouts) if rollouts else {})

    def _logs_of(self, rollouts: list[Rollout]) -> dict[str, float]:
        names = dict(zip(self.rewards.functions, self.trainer.reward_func_names, strict=True))
        own = summary([each.figures() for each in rollouts])
        logs = {name: value for name, value in means_by_name([x.logged for x in rollouts]).items() if name not in names}
        logs |= {name: own.get(name, math.nan) for name in ("reward", "reward_std")}
        logs |= {"frac_reward_zero_std": _share_of_alike(rollouts), "completions/clipped_ratio": own["truncated_ratio"]}
        ended = [each.length for each in rollouts if not each.is_truncated] or [0]
        for kind, lengths in (("length", [each.length for each in rollouts]), ("terminated_length", ended)):
            logs |= {f"completions/{f.__name__}_{kind}": float(f(lengths)) for f in (statistics.mean, min, max)}
        for ours, theirs in names.items():
            values = [each.logged[ours] for each in rollouts if ours in each.logged]
            logs[f"rewards/{theirs}/mean"] = statistics.mean(values) if values else math.nan
            logs[f"rewards/{theirs}/std"] = statistics.stdev(values) if len(values) > 1 else math.nan
        for each in rollouts:
            rewards = {theirs: each.logged.get(ours, math.nan) for ours, theirs in names.items()}
            internals.add_completion(self.trainer, each.prompt, each.completion, each.advantage, rewards)
        return logs

    @override
    def step_options(self) -> StepOptions:
        """TRL's batch sizes count completions."""
        return dataclasses.replace(super().step_options(), group_size=self.settings.num_generations)


def _share_of_alike(rollouts: list[Rollout]) -> float:
    """The share of groups in which every completion has the same reward."""
    size = max(each.sample for each in rollouts) + 1
    groups = (rollouts[start : start + size] for start in range(0, len(rollouts), size))
    return statistics.fmean(not any(each.advantage for each in group) for group in groups)


def _is_json(value: Any) -> bool:
    try:
        return bool(json.dumps(value))
    except TypeError:
        return False


def _without_nan(rewards: Any) -> Any:
    if isinstance(rewards, str) or not isinstance(rewards, Iterable):
        return rewards
    return [None if each != each else each for each in rewards]  # only NaN differs from itself


async def _awaited_without_nan(rewards: Awaitable[Any]) -> Any:
    return _without_nan(await rewards)


class GRPOTrainer(TaskTrainer, trl.GRPOTrainer, hf.Trainer):
    """Takes what `trl.GRPOTrainer` takes."""

    task_class = Grpo
    called = TaskTrainer.called - {"get_train_dataloader", "_get_train_sampler"}
    get_eval_dataloader = hf.Trainer.get_eval_dataloader  # TRL's repeats each row, for its group

    @override
    def get_train_dataloader(self) -> Any:
        rows = self.train_dataset
        rows = rows.shuffle(seed=self.args.seed) if is_stream(rows) and self.args.shuffle_dataset else rows
        with patched(self, "train_dataset", rows):
            return hf.Trainer.get_train_dataloader(self)

    @override
    def _order_of(self, loader: Any) -> Order | None:
        def order(rows: int, epoch: int) -> np.ndarray:
            generator = torch.Generator().manual_seed(self.args.seed)  # TRL seeds it once for all epochs
            for _ in range(epoch):
                torch.randperm(rows, generator=generator)
            return torch.randperm(rows, generator=generator).numpy()

        return order if self.args.shuffle_dataset else None

    @override
    def refuse_arguments(self) -> None:
        if self.given.get("environment_factory"):
            raise UsageError("environment_factory is not supported. Give `tools`, or a `rollout_func`.")
        if (args := self.given.get("args")) is None:
            return
        if args.use_vllm and self.given.get("rollout_func"):
            raise UsageError("truestep starts no vLLM for a rollout_func to use. Drop use_vllm, and call your server.")
        if args.steps_per_generation != args.gradient_accumulation_steps:
            raise UsageError(
                "generation_batch_size and steps_per_generation must leave one optimizer step for each batch of "
                "rollouts. Drop them. For several steps on the same rollouts, set num_iterations."
            )
        if args.max_completion_length is None:
            raise UsageError("max_completion_length cannot be None. Give a number of tokens.")

    @override
    def task_flags(self) -> dict[str, Any]:
        flags, args = super().task_flags(), self.args
        pairs = zip(self.reward_funcs, self.reward_processing_classes, strict=True)
        flags["reward_funcs"] = [
            self._scoring(*pair) if isinstance(pair[0], nn.Module) else self._as_trl_calls(pair[0]) for pair in pairs
        ]
        flags |= {"tools": self.tools or None, "function_timeout": args.ddp_timeout / 3}  # TRL sets no limit
        if args.loss_type == "bnpo":  # which is dapo in one batch
            flags["loss_type"] = "dapo"
        if function := self.rollout_func:
            stored = base_of(self.model).generation_config  # which is blank while rollouts are drawn

            @functools.wraps(function)
            def draw(prompts: list[Any], _: Any) -> Any:
                uncorrected = {} if args.vllm_importance_sampling_correction else {"logprobs": None}
                with patched(base_of(self.model), "generation_config", stored):
                    return {**function(prompts, self), **uncorrected}

            if args.vllm_importance_sampling_clip_max is None:  # which is no limit in TRL
                flags["vllm_importance_sampling_clip_max"] = torch.finfo().max
            return flags | {"rollout_func": draw}
        unused = ("vllm_", *["num_generations_eval"] * (self.eval_dataset is None))
        return {name: value for name, value in flags.items() if not name.startswith(unused)}

    def _as_trl_calls(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """In TRL a reward function gets the trainer's own state and parsed turns, and NaN is "does not apply"."""
        tokenizer = internals.tokenizer_of(self)
        parses = any(getattr(tokenizer, f"response_{name}", None) for name in ("template", "schema"))

        def parsed(prompt: Any, turns: Any, ids: list[int]) -> Any:
            if isinstance(turns, str):
                return turns
            options: Any = {"prefix": internals.prompt_ids(self, prompt), "tools": self.tools}
            if len(turns) == 1:
                return [parse_response(tokenizer, ids, **options)]
            texts = (tokenizer.encode(each["content"], add_special_tokens=False) for each in turns)
            return [
                turn | parse_response(tokenizer, own, **options) if own and turn["role"] == "assistant" else turn
                for turn, own in zip(turns, texts, strict=True)
            ]

        def call(**given: Any) -> Any:
            rows = given["prompts"], given["completions"], given["completion_ids"]
            given["completions"] = list(map(parsed, *rows)) if parses else rows[1]
            rewards = function(**given | {"trainer_state": self.state})
            return _awaited_without_nan(rewards) if inspect.isawaitable(rewards) else _without_nan(rewards)

        call.__name__ = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        return call

    def _scoring(self, model: Any, tokenizer: Any) -> Callable[..., Any]:
        """A reward model as a function, which reads an exchange as TRL has it read."""

        def reward_model(prompts: Sequence[Any], completions: Sequence[Any]) -> list[float]:
            texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
            if not isinstance(texts[0], str):
                options: Any = self.chat_template_kwargs
                texts = [trl.apply_chat_template({"messages": each}, tokenizer, **options)["text"] for each in texts]
            inputs = tokenizer(texts, return_tensors="pt", padding=True, padding_side="right", add_special_tokens=False)
            with torch.no_grad():
                return model(**inputs.to(model.device)).logits[:, 0].tolist()

        return reward_model

    @override
    def example(self, row: Any, number: int) -> Example:
        ids = None if row.get("image") or row.get("images") else internals.prompt_ids(self, row["prompt"])
        if ids is None:
            raise UsageError(f"Row {number} has images, and rollouts read only text. Keep TRL's trainer for those.")
        if not 0 < len(ids) < (position_limit(self.model.config) or math.inf):
            raise UsageError(f"The prompt of row {number} has {len(ids):,} tokens, which the model cannot complete.")
        objects = {name: value for name, value in row.items() if not _is_json(value)}
        return PromptWithObjects(**vars(prompt_example(ids, row["prompt"], row, number)), objects=objects)

    @override
    def readable(self, rows: Any) -> Any:
        return rows

    @override
    def trial_class(self, *, streams: bool) -> type[TrlTrial]:
        return TrlGrpoTrial
