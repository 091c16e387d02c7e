"""Each mistake is a TrialError that names the method and the remedy, on every rank."""

import pytest
import torch

import truestep
from tests.determined.trials import Regression, assert_refused, examples, fit, fit_all, initialize, network
from tests.support.ranks import run_ranks


class ReturnsAFloat(Regression):
    def train_batch(self, *arguments):
        loss = super().train_batch(*arguments)
        return loss.item() if self.context.distributed.rank == 1 else loss


class EvaluatesToATensor(Regression):
    def evaluate_batch(self, dataloader_iter, batch_idx):
        return self.loss(next(dataloader_iter))


class VaryingKeys(Regression):
    def evaluate_batch(self, dataloader_iter, batch_idx):
        return {"loss": 1} | ({"extra": 2} if (batch_idx, self.context.distributed.rank) == (1, 1) else {})


class GreedyEvaluation(Regression):
    def evaluate_batch(self, dataloader_iter, batch_idx):
        return {"loss": self.loss(next(dataloader_iter)) + self.loss(next(dataloader_iter))}


class MissingReducer(Regression):
    def evaluation_reducer(self):
        return {"accuracy": truestep.Reducer.MAX}


class Unfinished(Regression):
    def build_callbacks(self):
        self.context.disable_auto_grad_accumulation()
        return {}


class NeverSteps(Regression):
    def train_batch(self, dataloader_iter, epoch_idx, batch_idx):
        return self.loss(next(dataloader_iter))


class TwoMpus(Regression):
    def __init__(self, context):
        super().__init__(context)
        for _ in range(2):
            context.set_mpu(truestep.make_data_parallel_mpu(context.distributed))


class ForeignOnOneRank(Regression):
    def build_training_data_loader(self):
        return (torch.utils.data.DataLoader if self.context.distributed.rank else truestep.DataLoader)(examples(), 2)


class ForeignValidation(Regression):
    def build_validation_data_loader(self):
        return torch.utils.data.DataLoader(examples(), 2)


class Endless(Regression):
    def build_training_data_loader(self):
        self.context.disable_dataset_reproducibility_checks()
        return (batch for batch in self.loader(examples()))


class NoEngine(truestep.DeepSpeedTrial):
    pass


class WrapsAModule(truestep.DeepSpeedTrial):
    def __init__(self, context):
        context.wrap_model_engine(network())


class TwoEngines(Regression):
    def __init__(self, context):
        super().__init__(context)
        context.wrap_model_engine(initialize(network()))


class Smaller(Regression):
    def model(self):
        return network()[:2]


MISTAKES = [
    ({"trial": ReturnsAFloat}, "`train_batch` returned float. Return a dict"),
    ({"trial": EvaluatesToATensor}, "`evaluate_batch` returned Tensor. Return a dict"),
    ({"trial": VaryingKeys}, "`evaluate_batch` returned the keys .*extra.* Return the same keys"),
    ({"trial": GreedyEvaluation}, "`evaluate_batch` ran out of data. Draw one"),
    ({"trial": MissingReducer}, "`evaluation_reducer` gave None for 'validation_loss'. Return a Reducer"),
    ({"trial": Unfinished}, "`train_batch` ended batch 0 before .* Call its `backward` and `step` for each of the 2"),
    ({"trial": NeverSteps}, "`train_batch` ended batch 0 before .* Call its `backward` and `step` once"),
    ({"trial": TwoMpus}, "`set_mpu` was called twice. Call it once"),
    ({"trial": ForeignOnOneRank}, "`build_training_data_loader` returned a torch.*reproducibility_checks"),
    ({"trial": ForeignValidation}, "`build_validation_data_loader` returned a torch.*reproducibility_checks"),
    ({"trial": Endless, "options": {"checkpoint_period": truestep.Epoch(1)}}, "`fit` cannot count epochs .* Use Batch"),
    ({"trial": NoEngine}, "`fit` needs an engine. Call `context.wrap_model_engine`"),
    ({"trial": WrapsAModule}, "`wrap_model_engine` got Sequential. Give the first result"),
    ({"length": None}, "`fit` has no max_length. Give one"),
    ({"length": truestep.Batch([1, 2])}, "`fit` got max_length=.* Give one positive count"),
    ({"init": {"layout": truestep.Layout(zero_stage=2)}}, "`init` got zero_stage, .* Set it in the config"),
    ({"init": {"recipe": truestep.Recipe(global_batch_size=4)}}, "the engine's is 8. Set it in DeepSpeed's config"),
    ({"init": {"distributed": "everyone"}}, "`init` got distributed=.* Leave it out"),
]


def make_mistakes(folder):
    for index, (arguments, message) in enumerate(MISTAKES):
        with pytest.raises(truestep.TrialError, match=message):
            fit(folder / str(index), **{"length": 1} | arguments)
    return len(MISTAKES)


@pytest.mark.quick
def test_both_ranks_raise_each_mistake(tmp_path):
    assert run_ranks(2, make_mistakes, tmp_path, timeout=120) == [len(MISTAKES)] * 2


def test_a_checkpoint_of_other_engines_is_refused(tmp_path):
    run_ranks(2, fit_all, (tmp_path, 1, {}))
    assert_refused(2, fit, tmp_path, 2, TwoEngines, saying=["`wrap_model_engine` got", "Wrap the same engines"])
    assert_refused(2, fit, tmp_path, 2, Smaller, saying=["`wrap_model_engine` has no 2.bias", "as the stored run did"])


class UnfinishedOnOneRank(Regression):
    def build_callbacks(self):
        if self.context.distributed.rank == 1:
            self.context.disable_auto_grad_accumulation()
        return {}


def test_no_rank_waits_for_one_that_ended_its_accumulation_early(tmp_path):
    with pytest.raises(truestep.TrialError, match="`train_batch` ended batch 0"):
        run_ranks(2, fit, tmp_path, 1, UnfinishedOnOneRank, timeout=90)


@pytest.mark.parametrize(
    "options",
    [{"batch_size": None}, {"sampler": torch.utils.data.DistributedSampler(range(4), num_replicas=2, rank=0)}],
)
def test_a_loader_that_cannot_be_sharded_is_refused(options):
    with pytest.raises(truestep.TrialError, match="`DataLoader`"):
        truestep.DataLoader(range(4), **options)


class OtherBatch(Regression):
    def build_training_data_loader(self):
        return truestep.DataLoader(examples(), self.context.get_train_micro_batch_size_per_gpu() + 1)


def test_a_loader_with_another_batch_than_deepspeeds_is_refused(tmp_path):
    assert_refused(1, fit, tmp_path, 1, trial=OtherBatch, saying=["get_train_micro_batch_size_per_gpu"])
