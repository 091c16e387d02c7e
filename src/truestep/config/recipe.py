"""The recipe: what is learned."""

from dataclasses import dataclass
from typing import Any, Literal

from typing_extensions import override

from truestep.config.fields import Count, Fraction, Natural, NonNegative, Positive, Settings, setting
from truestep.errors import UsageError

Optimizer = Literal["adamw", "adamw_8bit", "adam", "sgd", "adagrad", "rmsprop", "lion", "adafactor", "lamb", "muon"]
Schedule = Literal[
    "linear", "cosine", "cosine_with_restarts", "cosine_with_min_lr", "polynomial", "constant", "constant_with_warmup",
    "inverse_sqrt", "warmup_stable_decay", "WarmupLR", "WarmupDecayLR", "WarmupCosineLR", "OneCycle", "LRRangeTest",
]  # fmt: skip

# The settings that only the recipe's own optimizer and schedule read.
OPTIMIZER_FIELDS = ("optim", "optim_args", "learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")
LENGTH_FIELDS = ("max_steps", "num_train_epochs")  # which a resume may change
SCHEDULE_FIELDS = ("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio")


@dataclass(frozen=True, kw_only=True)
class Recipe(Settings):
    """What is learned. Two runs with one recipe take the same steps, whatever their layouts."""

    global_batch_size: Count | None = setting(
        None, "Examples in one optimizer step. Default: per-device batch (8) x accumulation x processes."
    )
    learning_rate: NonNegative = setting(5e-5, "The peak learning rate. A task may have a default of its own.")
    optim: Optimizer = setting(
        "adamw", "The optimizer. adamw_8bit needs the extra 8bit. muon leaves embeddings, heads and vectors to AdamW."
    )
    optim_args: dict[str, Any] | None = setting(None, "More arguments for the optimizer, such as momentum=0.9.")
    weight_decay: NonNegative = setting(0.0, "Weight decay, on everything but biases and norms.")
    adam_beta1: Fraction = setting(0.9, "Adam's first beta.")
    adam_beta2: Fraction = setting(0.999, "Adam's second beta.")
    adam_epsilon: Positive = setting(1e-8, "Adam's epsilon.")
    max_grad_norm: NonNegative = setting(1.0, "Clip the global gradient norm to this. 0 is off.")
    label_smoothing_factor: Fraction = setting(0.0, "Spread so much of each target over all classes or tokens.")
    neftune_noise_alpha: NonNegative = setting(0.0, "Add NEFTune's noise to a language model's embeddings, such as 5.")
    router_aux_loss_coef: NonNegative | None = setting(
        None, "The weight of a mixture of experts' balancing loss. Default: the model's, if its config asks for it."
    )
    lr_scheduler_type: Schedule = setting("linear", "The learning-rate schedule: transformers', or DeepSpeed's.")
    lr_scheduler_kwargs: dict[str, Any] | None = setting(None, "More arguments for the schedule, as JSON.")
    warmup_steps: Natural = setting(0, "Optimizer steps of warm-up.")
    warmup_ratio: Fraction = setting(0.0, "Warm-up as a share of all steps.")
    num_train_epochs: Positive | None = setting(None, "Passes over the data. Default for `truestep train`: 3.")
    max_steps: Count | None = setting(None, "Optimizer steps in all. Wins over num_train_epochs.")
    shuffle: bool = setting(True, "Shuffle each epoch. false keeps the data's order.")
    seed: Natural = setting(42, "Seeds the order, new weights and dropout.")

    @override
    def _check(self) -> None:
        if self.warmup_steps and self.warmup_ratio:
            raise UsageError("--warmup_steps and --warmup_ratio are both set. Give one of them.")
