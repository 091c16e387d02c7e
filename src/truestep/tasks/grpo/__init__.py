"""Group relative policy optimisation: a model learns to favour the better rewarded of its own completions."""

import dataclasses
from typing import Any, ClassVar, Literal

import pydantic
from typing_extensions import override

from truestep.config.fields import Count, LocalPath, NonNegative, Positive, setting
from truestep.data import columns
from truestep.data.columns import Schema
from truestep.data.readers.table import Table, listing
from truestep.data.text.records import ends_unanswered
from truestep.errors import UsageError
from truestep.tasks.grpo.exact_match import ANSWERS, VERLS, exact_match
from truestep.tasks.rollouts import PromptTask, RolloutSettings
from truestep.tasks.rollouts.functions import Function, GivenFunction

BUILT_IN = {"exact_match": exact_match}
_CORRECTION = {"vllm_importance_sampling_mode": "sequence_mask", "vllm_importance_sampling_clip_max": 3.0}


@dataclasses.dataclass(frozen=True, kw_only=True)
class GrpoSettings(RolloutSettings):
    """GRPO."""

    defaults: ClassVar[dict[str, Any]] = RolloutSettings.defaults | {
        "num_generations": 8,
        "num_iterations": 1,
        "loss_type": "dapo",
        "beta": 0.0,
        "epsilon": 0.2,
        "importance_sampling_level": "token",
        "scale_rewards": "group",
        "mask_truncated_completions": False,
    }

    reward_funcs: tuple[Function, ...] | None = setting(
        None, "Each is FILE.py:NAME, MODULE.NAME, a reward model's folder or name, or exact_match."
    )
    reward_weights: tuple[pydantic.FiniteFloat, ...] | None = setting(None, "One for each function. Default: all 1.")
    num_generations: Count | None = setting(None, "Completions of each prompt, which make up its group. Default: 8.")
    num_generations_eval: Count | None = setting(None, "The same in an evaluation. Default: as in training.")
    num_iterations: Count | None = setting(None, "Optimizer steps on each batch of rollouts. Default: 1.")
    loss_type: Literal["dapo", "grpo", "dr_grpo"] | None = setting(
        None, "What the tokens' losses are divided by. Default: dapo, by the step's tokens."
    )
    beta: NonNegative | None = setting(None, "The weight of the KL divergence from the reference. Default: 0.")
    ref_model: LocalPath | None = setting(
        None, "The reference: a model or an adapter. Default: the model that the run starts from."
    )
    epsilon: Positive | None = setting(
        None, "How far the importance ratio may move before it is clipped. Default: 0.2."
    )
    epsilon_high: Positive | None = setting(None, "The same upwards. Default: epsilon.")
    importance_sampling_level: Literal["token", "sequence"] | None = setting(
        None, "sequence gives all of a completion's tokens their mean ratio, as in GSPO. Default: token."
    )
    scale_rewards: Literal["group", "batch", "none"] | None = setting(
        None, "Whose standard deviation divides the advantages. Default: group."
    )
    mask_truncated_completions: bool | None = setting(None, "Do not train on completions that the limit has cut off.")
    rollout_func: Function | None = setting(None, "A function that draws the rollouts in truestep's place.")
    vllm_importance_sampling_mode: (
        Literal["sequence_mask", "sequence_truncate", "token_mask", "token_truncate"] | None
    ) = setting(None, "How the loss corrects for that function's log-probabilities. Default: sequence_mask.")
    vllm_importance_sampling_clip_max: Positive | None = setting(None, "The largest such correction. Default: 3.")

    @override
    def _check(self) -> None:
        super()._check()
        if self.num_generations == 1:
            raise UsageError("--num_generations 1 leaves a completion nothing to be compared with. Give 2 or more.")
        if self.reward_weights and len(self.reward_weights) != len(self.reward_funcs or ()):
            counts = f"{len(self.reward_weights)} values for {len(self.reward_funcs or ())} of --reward_funcs"
            raise UsageError(f"--reward_weights has {counts}. Give one for each.")
        if self.ref_model and not self.beta:
            raise UsageError("--ref_model is for the KL term, which needs --beta above 0. Give that, or drop it.")
        if not self.rollout_func and (flag := next((name for name in _CORRECTION if getattr(self, name)), None)):
            raise UsageError(f"--{flag} needs --rollout_func. Give that, or drop it.")
        others = {"tools": self.tools, "top_k": self.top_k, "top_p": self.top_p not in (None, 1)}
        others["ds3_gather_for_generation false"] = self.ds3_gather_for_generation is False
        if self.rollout_func and (flag := next((name for name, is_set in others.items() if is_set), None)):
            raise UsageError(f"--{flag} does not go with --rollout_func, which draws in its own way. Drop one of them.")

    @override
    def resolved(self) -> Any:
        own = super().resolved()
        usual = {"epsilon_high": own.epsilon, "num_generations_eval": own.num_generations}
        usual |= {"reward_weights": (1.0,) * len(own.reward_funcs or ())} | (_CORRECTION if own.rollout_func else {})
        return dataclasses.replace(own, **{name: value for name, value in usual.items() if getattr(own, name) is None})


def is_built_in(name: str) -> bool:
    return name in BUILT_IN and not isinstance(name, GivenFunction)


def _has_answers(table: Table, schema: Schema) -> bool:
    if columns.named(table, (*ANSWERS, VERLS)):
        return True
    return schema.kind == "conversations" and not ends_unanswered(table, schema.inputs[0])


class Grpo(PromptTask):
    name = "grpo"
    needs = "--reward_funcs to learn from rewards"
    settings_class = GrpoSettings
    keeps_reference = True
    trial = "truestep.tasks.grpo.trial:GrpoTrial"

    @override
    def needs_reference(self, *, trains: bool = True) -> bool:
        return trains and bool(self.settings.beta)

    @override
    def steps_per_batch(self) -> int:
        return self.settings.num_iterations or 1

    @override
    def schema(self, table: Table, like: Schema | None) -> Schema:
        schema = super().schema(table, like)
        if any(map(is_built_in, self.settings.reward_funcs or ())) and not _has_answers(table, schema):
            raise UsageError(
                f"{table.name}: exact_match needs the right answers, and the columns are {listing(table.columns)}. "
                "Name theirs answer."
            )
        others = [column for column in table.columns if column not in (*schema.inputs, *schema.extras.values())]
        return dataclasses.replace(schema, extras=schema.extras | {f"reward's {column}": column for column in others})
