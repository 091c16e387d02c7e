"""The recipe's optimizer."""

import copy
import math
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

from tests.support import toy
from tests.support.jobs import read_steps, train
from tests.support.models import token_rows, write_rows
from tests.support.ranks import run_ranks
from truestep.config.recipe import OPTIMIZER_FIELDS, Recipe
from truestep.engines.optim.elementwise import is_elementwise
from truestep.engines.optim.optimizers import build_optimizer
from truestep.engines.optim.update_rules import Adafactor, Lion
from truestep.errors import UsageError


class ScaleRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(3))


def linear():
    torch.manual_seed(0)
    return nn.Linear(4, 3).double()


def gradients(model, step):
    generator = torch.Generator().manual_seed(step)
    return [torch.randn(parameter.shape, generator=generator).to(parameter) for parameter in model.parameters()]


def trained(model, optimizer):
    for step in range(1, 5):
        for parameter, gradient in zip(model.parameters(), gradients(model, step), strict=True):
            parameter.grad = gradient
        optimizer.step()
    return [parameter.detach() for parameter in model.parameters()]


@pytest.mark.quick
def test_biases_and_norms_are_spared_by_type_and_name_and_frozen_weights_are_left_out():
    model = nn.ModuleDict({"a": nn.Linear(2, 2), "ln_1": nn.LayerNorm(2), "b": ScaleRMSNorm(), "c": nn.BatchNorm1d(2)})
    model.update({"normal": nn.Linear(2, 2, bias=False), "frozen": nn.Linear(2, 2).requires_grad_(False)})
    names = {parameter: name for name, parameter in model.named_parameters()}
    for parameter in names:
        parameter.data = torch.empty(0)  # as ZeRO-3 leaves them
    optimizer = build_optimizer(model, Recipe(weight_decay=0.1))
    assert {group["weight_decay"]: [names[p] for p in group["params"]] for group in optimizer.param_groups} == {
        0.1: ["a.weight", "normal.weight"],
        0.0: ["a.bias", "ln_1.weight", "ln_1.bias", "b.gain", "c.weight", "c.bias"],
    }
    assert optimizer.defaults["fused"]
    assert len(build_optimizer(nn.LayerNorm(2), Recipe(weight_decay=0.1)).param_groups) == 1


@pytest.mark.parametrize(
    "block",
    [
        {"type": "Adam", "params": {"torch_adam": True}},
        {"type": "Adam", "params": {"torch_adam": True, "adam_w_mode": False, "weight_decay": 0.1, "lr": 0.1}},
        {"type": "AdamW", "params": {"torch_adam": True, "adam_w_mode": False, "betas": [0.5, 0.7], "eps": 0.1}},
        {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}},
        {"type": "Adagrad", "params": {"eps": 0.1}},
        {"type": "RMSprop", "params": {"alpha": 0.5}},
    ],
)
def test_an_optimizer_block_equals_the_optimizer_that_deepspeed_builds(resolve, block):
    from deepspeed import DeepSpeedEngine
    from deepspeed.runtime.config import DEEPSPEED_OPTIMIZERS

    name = block["type"].lower() if block["type"].lower() in DEEPSPEED_OPTIMIZERS else block["type"]
    engine = SimpleNamespace(
        optimizer_name=lambda: name,
        optimizer_params=lambda: block["params"],
        zero_use_cpu_optimizer=lambda: False,
        get_optimizer_configuration=lambda *given: DeepSpeedEngine.get_optimizer_configuration(None, *given),
    )
    ours, theirs = linear(), linear()
    expected = trained(theirs, DeepSpeedEngine._configure_basic_optimizer(engine, theirs.parameters()))
    optimizer = build_optimizer(ours, resolve("", {"optimizer": block}).recipe)
    torch.testing.assert_close(trained(ours, optimizer), expected)


# DeepSpeed has these rules only as native kernels, which are restated here.
def uncorrected_adam(weight, grad, mean, square, step):
    mean, square = 0.9 * mean + 0.1 * grad, 0.999 * square + 0.001 * grad**2
    return weight - 0.1 * (mean / (square.sqrt() + 1e-8) + 0.2 * weight), mean, square


def lion(weight, grad, mean, square, step):
    return weight - 0.1 * ((0.9 * mean + 0.1 * grad).sign() + 0.2 * weight), 0.999 * mean + 0.001 * grad, square


def lamb(weight, grad, mean, square, step):
    mean, square = 0.9 * mean + 0.1 * grad, 0.999 * square + 0.001 * grad**2
    update = mean / (square.sqrt() + 1e-8) + 0.2 * weight
    size = 0.1 * math.sqrt(1 - 0.999**step) / (1 - 0.9**step)
    return weight - size * (weight.norm() / update.norm()).clamp(0.01, 0.08) * update, mean, square


@pytest.mark.parametrize(
    ("kind", "params", "rule"),
    [("Adam", {"bias_correction": False}, uncorrected_adam), ("Lion", {}, lion), ("Lamb", {"max_coeff": 0.08}, lamb)],
)
def test_deepspeeds_kernels(resolve, kind, params, rule):
    model = linear()
    states = [(parameter.detach().clone(), 0, 0) for parameter in model.parameters()]
    for step in range(1, 5):
        states = [rule(w, g, m, v, step) for (w, m, v), g in zip(states, gradients(model, step), strict=True)]
    recipe = resolve("", {"optimizer": {"type": kind, "params": {"lr": 0.1, "weight_decay": 0.2, **params}}}).recipe
    torch.testing.assert_close(trained(model, build_optimizer(model, recipe)), [state[0] for state in states])


def test_adafactor_equals_trainers():
    from transformers.optimization import Adafactor as Theirs

    ours = linear().float()
    theirs = copy.deepcopy(ours)
    expected = trained(theirs, Theirs(theirs.parameters(), lr=0.1, scale_parameter=False, relative_step=False))
    optimizer = build_optimizer(ours, Recipe(optim="adafactor", learning_rate=0.1))
    torch.testing.assert_close(trained(ours, optimizer), expected)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [("momentun=0.9", "Did you mean momentum"), ("lr=1", "flag of its own"), ("momentum=-1", "Invalid momentum")],
)
def test_wrong_arguments_are_refused(arguments, words):
    with pytest.raises(UsageError, match=words):
        build_optimizer(linear(), Recipe(optim="sgd", optim_args=arguments))


@pytest.mark.parametrize(
    ("base", "arguments", "expected"),
    [
        (torch.optim.AdamW, {}, True),
        (torch.optim.Adagrad, {}, True),
        (Lion, {"lr": 0, "betas": (0.9, 0.99), "weight_decay": 0}, True),
        (torch.optim.Adafactor, {}, False),
        (torch.optim.Muon, {}, False),
        (Adafactor, {"lr": 0, "weight_decay": 0}, False),
    ],
)
def test_is_elementwise_by_the_list_and_by_the_probe(base, arguments, expected):
    weights = [nn.Parameter(torch.ones(2, 2))]
    unknown = type("Unknown", (base,), {})(weights, **arguments)
    random_state = torch.get_rng_state()
    assert is_elementwise(base(weights, **arguments)) is expected
    assert is_elementwise(unknown) is expected
    assert torch.equal(torch.get_rng_state(), random_state) and torch.equal(weights[0], torch.ones(2, 2))


@pytest.fixture
def job(tiny_model, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", token_rows(8, longest=20))
    model = tiny_model("llama", num_hidden_layers=1)
    return {"model_name_or_path": model, "train_file": rows, "global_batch_size": 4, "max_steps": 4}


@pytest.mark.parametrize(
    "recipe",
    [
        {"optim": "adamw", "optim_args": "bias_correction=false", "adam_epsilon": 1e-3},
        {"optim": "lion"},
        {"optim": "sgd", "optim_args": "momentum=0.9"},
        {"optim": "adagrad", "optim_args": "eps=1e-3"},
    ],
    ids=lambda recipe: recipe["optim"],
)
def test_an_elementwise_optimizer_takes_the_same_steps_on_shards(job, recipe, tmp_path):
    losses = []
    for ranks, layout in ((1, {}), (2, {"engine": "fsdp"}), (2, {"zero_stage": 3})):
        run = tmp_path / f"run-{len(losses)}"
        train(ranks, **job, **recipe, **layout, learning_rate=0.01, weight_decay=0.1, output_dir=run)
        losses.append([step["loss"] for step in read_steps(run)])
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)
    assert losses[2] == pytest.approx(losses[0], rel=1e-5)


def test_muon_trains_a_model_that_is_built_in_shards(job, tmp_path):
    losses = []
    for ranks, layout in ((1, {}), (2, {"zero_stage": 3})):
        train(ranks, **job, **layout, optim="muon", learning_rate=0.01, output_dir=tmp_path / str(ranks))
        losses.append([step["loss"] for step in read_steps(tmp_path / str(ranks))])
    assert losses[1] == pytest.approx(losses[0], rel=1e-3) and losses[0][2] < losses[0][0]


class WithTheRecipes(toy.ToyTrial):
    def __init__(self, context):
        super().__init__(context, optimizer=context.recipe_optimizer)


def fit_with_idle_settings(folder):
    for optim, name in [("sgd", "adam_beta1"), ("rmsprop", "adam_epsilon"), ("lion", "adam_epsilon")]:
        with pytest.raises(UsageError, match=f"{name} has no effect on {optim}"):
            toy.fit(folder / optim, trial=WithTheRecipes, steps=1, recipe={"optim": optim, name: 0.5})
    options = {"trial": WithTheRecipes, "recipe": {"optim": "sgd", "adam_beta1": 0.5}}
    with mock.patch("truestep.loop.context.fields_read_by", lambda _: OPTIMIZER_FIELDS):  # Earlier releases took it.
        toy.fit(folder / "stored", steps=1, **options)
    toy.fit(folder / "stored", steps=2, **options)


def test_adams_settings_are_refused_for_a_new_run_where_they_have_no_effect(tmp_path):
    run_ranks(1, fit_with_idle_settings, tmp_path)
