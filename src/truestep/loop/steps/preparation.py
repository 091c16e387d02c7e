"""The second stage of a step: the trial may replace its examples, with the help of its models."""

from truestep.data.batching.seeds import seed_generators
from truestep.engines.base import evaluating
from truestep.errors import TrialError
from truestep.loop.state import LoopState
from truestep.loop.steps.examples import GlobalBatch
from truestep.loop.trial import Trial


def prepare(trial: Trial, examples: GlobalBatch, state: LoopState) -> GlobalBatch:
    if type(trial).prepare is Trial.prepare:
        return examples
    if examples.is_own:
        raise TrialError("`prepare` gets the whole global batch, which no rank has with `per_rank_streams`.")
    own = examples.load_all()
    seed_generators(examples.seed, "prepare", examples.epoch, examples.number, device=state.ranks.device)
    with evaluating(engine.model for engine in state.engines.values()):
        if not (prepared := list(trial.prepare(own) or ())):
            raise TrialError("`prepare` returned no example. Return the list of those to use.")
    return examples.holding(prepared)
