"""Optimizers that read whole parameters take the one-process step on shards, and resume across layouts."""

import functools

import pytest
import torch
from transformers.optimization import Adafactor

from tests.engines.test_step import TWO_RANKS
from tests.support import toy
from tests.support.ranks import run_ranks
from tests.support.reference import assert_same_weights
from truestep import Recipe
from truestep.engines.optim import relay
from truestep.engines.optim.optimizers import build_optimizer
from truestep.errors import UsageError

pytestmark = pytest.mark.gpu
SHARDED = ("fsdp", "zero1", "zero2-offload", "zero3", "offload")
RATE, DECAY = 0.01, 0.1


def from_recipe(name, model):
    return build_optimizer(model, Recipe(optim=name, learning_rate=RATE, weight_decay=DECAY, adam_epsilon=1e-4))


def by_decay(named):
    return [
        {"params": [p for name, p in named if p.requires_grad and ("bias" in name) == is_bias], "weight_decay": decay}
        for is_bias, decay in ((False, DECAY), (True, 0.0))
    ]


def transformers_adafactor(model):
    return Adafactor(by_decay(list(model.named_parameters())), RATE, scale_parameter=False, relative_step=False)


class TorchsTwo:
    """Muon and AdamW as torch's manual pairs them."""

    def __init__(self, model):
        named = list(model.named_parameters())
        hidden = {name: p for name, p in named if name.startswith("blocks") and p.dim() == 2}
        muon = torch.optim.Muon(hidden.values(), RATE, weight_decay=DECAY, adjust_lr_fn="match_rms_adamw")
        self.both = muon, torch.optim.AdamW(by_decay([each for each in named if each[0] not in hidden]), RATE, eps=1e-4)
        self.param_groups, self.zero_grad = muon.param_groups, model.zero_grad

    def step(self):
        for optimizer in self.both:
            optimizer.step()


CASES = {
    "adafactor": (functools.partial(from_recipe, "adafactor"), transformers_adafactor),
    "lamb": (functools.partial(from_recipe, "lamb"),) * 2,  # which tests/config compares with its formula
    "muon": (functools.partial(from_recipe, "muon"), TorchsTwo),
    "unknown to truestep": (transformers_adafactor,) * 2,
}


def fit(folder, layout, optimizer, steps):
    options = {"optimizer": optimizer, "scheduler": None}
    toy.fit(folder, layout, steps=steps, recipe={"shuffle": False}, trial_options=options)


def through_the_layouts(folder, optimizer, first):
    relay.ROUND_ELEMENTS.update(cpu=60, cuda=60)  # so that there are several rounds
    for step, name in enumerate(SHARDED, first):
        fit(folder, TWO_RANKS[name], optimizer, step)


@pytest.mark.parametrize("name", CASES)
def test_a_run_that_changes_its_layout_at_every_step_equals_one_process(tmp_path, name):
    ours, theirs = CASES[name]
    run_ranks(3, fit, tmp_path, {"zero_stage": 2}, ours, 1)
    run_ranks(2, through_the_layouts, tmp_path, ours, 2)
    run_ranks(1, fit, tmp_path, {}, ours, 7)
    run_ranks(2, fit, tmp_path, TWO_RANKS["zero3"], ours, 9)
    # A gradient that rounds to another bf16 number changes Muon's update by a few of bf16's own steps.
    tolerance = RATE * 2**-5 if name == "muon" else 1e-5
    expected = toy.reference(9, optimizer=theirs, scheduler=None)[0]
    assert_same_weights(toy.final_weights(tmp_path), expected, tolerance=tolerance)


class Normalised(torch.optim.SGD):
    def step(self, closure=None):
        gradients = [p.grad for group in self.param_groups for p in group["params"] if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients)
        for gradient in gradients:
            gradient /= norm
        return super().step()


def normalised(model):
    return Normalised([parameter for parameter in model.parameters() if parameter.requires_grad], lr=RATE)


@pytest.mark.parametrize("name", ["zero1", "fsdp"])
def test_an_optimizer_whose_parameters_depend_on_each_other_is_refused(tmp_path, name):
    with pytest.raises(UsageError, match=r"Normalised's update of one parameter depends on the others.*engine='torch'"):
        run_ranks(1, fit, tmp_path, TWO_RANKS[name], normalised, 1)
