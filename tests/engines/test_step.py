"""The step, on a plain PyTorch model, against plain PyTorch."""

import functools
import math

import pytest
import torch
from torch import nn

import truestep
from tests.support import toy
from tests.support.jobs import always_sharded, read_json, read_steps
from tests.support.ranks import run_ranks, try_ranks
from tests.support.reference import assert_same_weights
from tests.support.toy import LAYOUTS, ToyTrial, final_weights, fit
from truestep.errors import TrialError, TruestepError
from truestep.loop.context import state_of

pytestmark = pytest.mark.gpu

IN_ORDER = {"shuffle": False, "max_grad_norm": 0}
SGD = {"optimizer": toy.plain_sgd, "scheduler": None}
TWO_RANKS = {name: layout for name, (_, layout) in LAYOUTS.items() if name != "torch"}
TWO_RANKS["zero2-offload"] = {"zero_stage": 2, "offload_optimizer_device": "cpu"}


def fit_each(folder, layouts, **options):
    return {name: fit(folder / name, layout, **options) for name, layout in layouts.items()}


def each_with(layouts=TWO_RANKS, **changes):
    return {name: layout | changes for name, layout in layouts.items()}


def assert_as_reference(folder, expected, tolerance=1e-5):
    weights, lines = expected
    assert toy.figures(folder, lines[0])[: len(lines)] == [pytest.approx(line, rel=tolerance) for line in lines]
    assert_same_weights(final_weights(folder), weights, tolerance=tolerance)


@pytest.mark.quick
def test_accumulation_with_a_short_last_step(tmp_path):
    """10 examples on 2 ranks are 5 micro-batches of one. Accumulating 4 gives 2 steps, the second a true mean."""
    layouts = each_with(per_device_train_batch_size=1, gradient_accumulation_steps=4)
    recipe = IN_ORDER | {"global_batch_size": None}
    run_ranks(
        2, fit_each, tmp_path, layouts, steps=truestep.Epoch(2), recipe=recipe, trial_options=SGD | {"examples": 10}
    )
    expected = toy.reference(4, examples=10, max_norm=0, **SGD)
    for name in layouts:
        assert [line["examples"] for line in read_steps(tmp_path / name)] == [8, 2, 8, 2]
        assert_as_reference(tmp_path / name, expected)
        model = toy.Net()
        model.load_state_dict(final_weights(tmp_path / name), strict=True)


def test_a_window_longer_than_the_epoch_is_one_step(tmp_path):
    run_ranks(2, fit, tmp_path, steps=truestep.Epoch(1), recipe=IN_ORDER, trial_options=SGD | {"examples": 5})
    assert len(read_steps(tmp_path)) == 1
    assert_as_reference(tmp_path, toy.reference(1, examples=5, max_norm=0, **SGD))


class Rows(truestep.Trial):
    """Example n touches row n of a table, and has the gradient `slopes[n]` there."""

    def __init__(self, context, slopes, rate=1.0, optimizer=torch.optim.SGD):
        self.slopes, table = slopes, nn.Embedding(len(slopes), 1)
        nn.init.zeros_(table.weight)
        context.wrap(table, optimizer(table.parameters(), lr=rate))

    def train_data(self):
        return list(enumerate(map(float, self.slopes)))

    def loss(self, model, batch):
        return (model(batch[0])[:, 0] * batch[1]).sum()


def moved_rows(tmp_path, layouts, slopes, **recipe):
    options = {"trial": Rows, "trial_options": {"slopes": slopes}, "steps": 1}
    recipe = IN_ORDER | {"global_batch_size": len(slopes)} | recipe
    run_ranks(2, fit_each, tmp_path, each_with(layouts, per_device_train_batch_size=1), recipe=recipe, **options)
    return [final_weights(tmp_path / name)["weight"][:, 0].tolist() for name in layouts]


def test_every_micro_batchs_rows_move(tmp_path):
    for rows in moved_rows(tmp_path, TWO_RANKS, [6, 12, 18, 24, 30, 36]):
        assert rows == pytest.approx([-1, -2, -3, -4, -5, -6])


def test_bf16_keeps_a_gradient_that_only_the_last_micro_batch_has(tmp_path):
    for rows in moved_rows(tmp_path, each_with(mixed_precision="bf16"), [0, 0, 0, 8]):
        assert rows == [0, 0, 0, -2]


@pytest.mark.parametrize(("limit", "norm"), [(0.1, 0.1), (0, 5000)])
def test_clipping_acts_once_on_the_global_norm(tmp_path, limit, norm):
    for rows in moved_rows(tmp_path, TWO_RANKS, [12000, 0, 0, 16000], max_grad_norm=limit):
        assert math.hypot(*rows) == pytest.approx(norm, rel=1e-5)
    assert read_steps(tmp_path / "zero3")[0]["grad_norm"] == pytest.approx(5000)


class OneRow(Rows):
    def loss(self, model, batch):
        return super().loss(model, (batch[0] * 0, batch[1]))


def test_bf16_gradients_add_up_in_fp32(tmp_path):
    """In bf16, 256 + 1 is 256."""
    overlapping = {"deepspeed": {"zero_optimization": {"stage": 1, "overlap_comm": True}}, "compile": "auto"}
    layouts = each_with(TWO_RANKS | {"overlapping": overlapping}, mixed_precision="bf16", per_device_train_batch_size=1)
    options = {"trial": OneRow, "trial_options": {"slopes": [256, 256] + [1] * 12 + [0, 0]}, "steps": 1}
    run_ranks(2, fit_each, tmp_path, layouts, recipe=IN_ORDER | {"global_batch_size": 16}, **options)
    moved = {name: final_weights(tmp_path / name)["weight"][0].item() for name in layouts}
    assert moved == dict.fromkeys(layouts, -524 / 16)


def test_bf16_starts_from_unrounded_master_weights(tmp_path):
    still = {"optimizer": zero_rate, "scheduler": None}
    run_ranks(2, fit_each, tmp_path, each_with(mixed_precision="bf16"), steps=1, trial_options=still)
    for name in TWO_RANKS:
        assert torch.equal(final_weights(tmp_path / name)["mix.weight"], toy.make_net().mix.weight), name


def zero_rate(model):
    return torch.optim.SGD(model.parameters(), lr=0.0)


def fit_in_fp16(*args, **options):
    """fp16 is slow on a CPU without it, but it works, and this model is tiny."""
    import deepspeed

    from truestep.engines import hardware

    hardware.cpu_has = lambda precision: True
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    return fit_each(*args, **options)


class Steep(ToyTrial):
    def loss(self, model, batch):
        return super().loss(model, batch) * 100


def slow_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.001)


def test_fp16_redoes_a_window_that_overflows(tmp_path):
    names = ("ddp", "fsdp", "zero2", "zero3", "zero2-offload")
    layouts = each_with({name: TWO_RANKS[name] for name in names}, mixed_precision="fp16")
    options = {"optimizer": slow_sgd, "scheduler": None}
    run_ranks(2, fit_in_fp16, tmp_path, layouts, steps=3, recipe=IN_ORDER, trial=Steep, trial_options=options)
    weights, _ = toy.reference(3, max_norm=0, **SGD)
    for name in layouts:
        assert_same_weights(final_weights(tmp_path / name), weights, tolerance=5e-3)
        assert (
            read_json(tmp_path / name / "checkpoint-3/state.json")["engines"]["model"]["loss_scaler"]["scale"] < 2**16
        )


class Scheduled(ToyTrial):
    def __init__(self, context):
        super().__init__(context, optimizer=context.recipe_optimizer, scheduler=context.recipe_scheduler)
        self.result = []
        self.engine.optimizer.register_step_pre_hook(
            lambda optimizer, *_: self.result.append(optimizer.param_groups[0]["lr"])
        )


@pytest.mark.parametrize(("ranks", "accumulation"), [(1, 1), (1, 3), (2, 1), (2, 3)])
def test_the_optimizer_sees_the_same_rates(tmp_path, ranks, accumulation):
    recipe = {"learning_rate": 0.9, "warmup_steps": 3, "global_batch_size": 6}
    rates = run_ranks(
        ranks, fit, tmp_path, {"gradient_accumulation_steps": accumulation}, trial=Scheduled, recipe=recipe
    )
    assert rates[0] == pytest.approx([0, 0.3, 0.6, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1])


class Infinite(ToyTrial):
    def __init__(self, context, steps):
        super().__init__(context)
        self.bad_steps = steps

    def loss(self, model, batch):
        is_bad = self.context.step + 1 in self.bad_steps and self.context.distributed.rank == 1 and model.training
        return super().loss(model, batch) * (math.inf if is_bad else 1)


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_an_infinite_gradient_on_one_rank_skips_the_step_on_all(tmp_path, precision):
    layouts = each_with(mixed_precision=precision, per_device_train_batch_size=2)
    options = {"trial": Infinite, "trial_options": {"steps": [2]}, "recipe": {"shuffle": False}}
    run_ranks(2, fit_each, tmp_path, layouts, steps=4, **options)
    weights, _ = toy.reference(4, skip=[2])
    for name in layouts:
        assert [line.get("skipped", False) for line in read_steps(tmp_path / name)] == [False, True, False, False]
        found = final_weights(tmp_path / name)
        assert all(tensor.isfinite().all() for tensor in found.values())
        if precision == "no":
            assert_same_weights(found, weights)


def test_a_long_run_of_infinite_gradients_is_an_error(tmp_path):
    with pytest.raises(TruestepError, match="not finite in 10 steps in a row"):
        run_ranks(2, fit, tmp_path, trial=Infinite, trial_options={"steps": range(2, 99)})


class Branches(truestep.Trial):
    """An example goes through one of two layers of the same shape."""

    def __init__(self, context, sides, optimizer=toy.plain_sgd):
        self.sides = sides
        context.wrap(self.make_model(), optimizer)

    @staticmethod
    def make_model():
        torch.manual_seed(0)
        return nn.ModuleDict({"left": nn.Linear(3, 1), "right": nn.Linear(3, 1)})

    def train_data(self):
        return self.sides

    def collate(self, examples):
        return examples

    def loss(self, model, batch):
        return sum(model[side](torch.ones(3, device=model[side].bias.device)).square().sum() for side in batch)


def branches_reference(windows, optimizer):
    model = Branches.make_model()
    stepper = optimizer(model)
    for window in windows:
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        (Branches.loss(None, model, window) / len(window)).backward()
        stepper.step()
    return model.state_dict()


@pytest.mark.parametrize("name", ["ddp", "zero0", "zero1", "zero2", "zero3", "fsdp"])
def test_ranks_on_different_branches_are_right_or_refused(tmp_path, name):
    options = {"trial": Branches, "trial_options": {"sides": ["left", "right"]}, "steps": 2}
    outcomes = try_ranks(
        2, fit, tmp_path, TWO_RANKS[name], recipe=IN_ORDER | {"global_batch_size": 2}, timeout=60, **options
    )
    if name in ("zero2", "zero3"):
        assert all(isinstance(outcome.error, TrialError) for outcome in outcomes), outcomes
        assert "engine='torch'" in str(outcomes[0].error)
    else:
        assert_same_weights(final_weights(tmp_path), branches_reference([["left", "right"]] * 2, toy.plain_sgd))


def test_an_unused_parameter_has_a_zero_gradient_on_every_engine(tmp_path):
    sides = ["left"] * 4 + ["right"] * 4
    options = {"trial": Branches, "trial_options": {"sides": sides, "optimizer": toy.two_groups}, "steps": 3}
    layouts = each_with(per_device_train_batch_size=1)
    run_ranks(2, fit_each, tmp_path, layouts, recipe=IN_ORDER | {"global_batch_size": 4}, **options)
    for name in layouts:
        expected = branches_reference([sides[:4], sides[4:], sides[:4]], toy.two_groups)
        assert_same_weights(final_weights(tmp_path / name), expected)


def optimizer_of(kind, model, **options):
    return kind([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.01, **options)


@pytest.mark.parametrize(
    ("kind", "options", "names"),
    [
        (torch.optim.Adafactor, {}, ["ddp", "zero0"]),
        (torch.optim.Adagrad, {"eps": 1e-3, "initial_accumulator_value": 0.1}, ["fsdp", "zero2", "zero3"]),
        (torch.optim.NAdam, {"eps": 1e-4}, ["fsdp", "zero1", "zero3"]),
        (torch.optim.SGD, {"momentum": 0.9}, ["fsdp", "zero1", "zero3"]),
    ],
)
def test_other_optimizers_are_exact_across_a_resume(tmp_path, kind, options, names):
    optimizer = functools.partial(optimizer_of, kind, **options)
    layouts = {name: TWO_RANKS[name] for name in names}
    for steps in (2, 4):
        run_ranks(
            2,
            fit_each,
            tmp_path,
            layouts,
            steps=steps,
            recipe={"shuffle": False},
            trial_options={"optimizer": optimizer},
        )
    for name in names:
        assert_same_weights(final_weights(tmp_path / name), toy.reference(4, optimizer=optimizer)[0])


class Built(ToyTrial):
    def __init__(self, context, factory):
        self.examples, self.noisy = toy.make_examples(40), False
        self.engine = context.wrap(factory, toy.two_groups)
        self.result = (self.engine.model.whole_when_built, state_of(context).display.notices, self.engine.state_dict())


def observed_net(reinitialise=False):
    model = toy.Net()
    if reinitialise:
        nn.init.normal_(model.mix.weight)
    assert model.shift.is_cpu  # as on every other layout, or a GPU's generator would draw the weights
    model.whole_when_built = model.blocks[0].up.weight.numel() > 0
    return model


@pytest.mark.parametrize("reinitialise", [False, True])
def test_a_factory_builds_into_shards_with_the_same_weights(tmp_path, reinitialise):
    layouts = {"ddp": {}, "zero3": {"deepspeed": always_sharded(3)}}
    options = {"factory": functools.partial(observed_net, reinitialise)}
    results = run_ranks(2, fit_each, tmp_path, layouts, steps=2, trial=Built, trial_options=options)[0]
    whole, notices, start = results["zero3"]
    assert whole == reinitialise == any("whole before sharding" in notice for notice in notices)
    assert_same_weights(start, results["ddp"][2], tolerance=0)
    assert_same_weights(final_weights(tmp_path / "zero3"), final_weights(tmp_path / "ddp"))


class WithEmptyGroup(ToyTrial):
    def __init__(self, context):
        self.examples, self.noisy, model = toy.make_examples(40), False, toy.make_net()
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.SGD([{"params": model.frozen.parameters(), "lr": 5}, {"params": trained}], lr=0.1)
        context.wrap(model, optimizer, toy.cosine(optimizer))


def test_a_group_of_frozen_parameters_changes_nothing(tmp_path):
    for steps, layout in ((2, {"zero_stage": 2}), (4, {})):
        run_ranks(1, fit, tmp_path, layout, steps=steps, trial=WithEmptyGroup, recipe={"shuffle": False})
    assert_same_weights(final_weights(tmp_path), toy.reference(4, optimizer=toy.plain_sgd)[0])
