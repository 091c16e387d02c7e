"""What a user writes: the data, and the loss."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils.data import default_collate

from truestep.data.batching.window import Window
from truestep.engines.losses import Losses
from truestep.errors import TrialError


class Trial:
    """Subclass this, wrap a model with `context.wrap`, and write `train_data` and `loss`."""

    per_rank_streams = False
    """Set this if each rank's iterable yields only its own examples. Such a run depends on the number of ranks."""

    def train_data(self) -> Any:
        """A map-style dataset or an iterable, the same on every rank.

        A dataset with a `lengths` sequence, the tokens in each example, is assigned to ranks by tokens.
        """
        raise TrialError(f"{type(self).__name__} has no `train_data`. Write it, and return a dataset.")

    def eval_data(self) -> Any:
        """Like `train_data`, or None for no evaluation."""
        return None

    def prepare(self, examples: list[Any]) -> list[Any]:
        """May replace a step's examples before they are cut into micro-batches, such as prompts by their rollouts.

        Every rank gets the whole global batch, and must return the same examples. It also runs in evaluation.
        The models run without gradients. Under ZeRO-3 or FSDP, every rank must call them equally often.
        """
        return examples

    def collate(self, examples: list[Any]) -> Any:
        """Makes a micro-batch of the examples. Its tensors are moved to the device afterwards."""
        return default_collate(examples)

    def weight(self, example: Any) -> float | Mapping[str, float]:
        """What an example adds to the loss's denominator, such as its labelled tokens. A mapping weighs named terms."""
        return 1

    def loss(self, model: nn.Module, batch: Any) -> Losses:
        """The loss summed over a micro-batch, or a mapping of names to such sums."""
        raise TrialError(f"{type(self).__name__} has no `loss`. Write it, and return the sum over the batch.")

    def window_loss(self, model: nn.Module, rows: Mapping[str, Tensor]) -> Losses:
        """A loss of the whole step, such as one with in-batch negatives. It is added as it is, so take its mean.

        `rows` has each tensor with a dimension that `loss` returned, joined over all micro-batches and ranks.
        """
        raise TrialError(f"{type(self).__name__} has no `window_loss`.")

    def train_step(self, window: Window) -> Mapping[str, float] | None:
        """Takes one step. Override it to update several engines. What it returns is logged with the step."""
        if len(engines := window.engines) != 1:
            raise TrialError(
                f"The default `train_step` trains one model, but {len(engines)} were wrapped with an optimizer. "
                "Call `context.wrap(model, optimizer)` once, or override `train_step` to update each engine."
            )
        is_written = getattr(self.window_loss, "__func__", None) is not Trial.window_loss
        engines[0].update(window, self.loss, self.window_loss if is_written else None)
        return None

    def evaluate(self, model: nn.Module, batch: Any) -> Mapping[str, Any]:
        """Returns a micro-batch's results. `model` is the first trained model.

        A scalar is a sum, and is reported divided by the total weight. Anything else holds one row for each
        example, and goes to `metrics`.
        """
        losses = self.loss(model, batch)
        return losses if isinstance(losses, Mapping) else {"loss": losses}

    def metrics(self, results: Mapping[str, Any]) -> Mapping[str, float]:
        """Computes more metrics from all ranks' results of `evaluate`: sums as means, and each example's row once."""
        return {}

    def identity(self) -> Mapping[str, Any]:
        """JSON values that must not change on a resume, such as a hash of the data."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Returns the trial's own state for checkpoints. The chief's is stored, and a resume gives it to every rank."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the state that `state_dict` returned."""
