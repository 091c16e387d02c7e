"""A GAN and a frozen teacher, against plain PyTorch."""

import pytest
import torch
from torch import nn
from torch.nn.functional import softplus

import truestep
from tests.support import toy
from tests.support.jobs import read_steps
from tests.support.ranks import run_ranks
from tests.support.reference import assert_same_weights
from tests.support.toy import LAYOUTS, final_weights, fit

pytestmark = pytest.mark.gpu

ENGINES = ["ddp", "fsdp", "zero1", "zero2", "zero3"]


def make_gan():
    torch.manual_seed(0)
    generator, critic = (nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, width)) for width in (3, 1))
    return generator, critic, list(zip(torch.randn(16, 3), torch.randn(16, 3) + 2, strict=True))


def critic_loss(generator, critic, noise, real):
    with torch.no_grad():
        fake = generator(noise)
    return softplus(critic(fake)).sum() + softplus(-critic(real)).sum()


def generator_loss(generator, critic, noise, real):
    return softplus(-critic(generator(noise))).sum()


class Gan(truestep.Trial):
    def __init__(self, context):
        generator, critic, self.pairs = make_gan()
        self.generator = context.wrap(generator, toy.two_groups, name="generator")
        self.critic = context.wrap(critic, toy.two_groups, name="critic")

    def train_data(self):
        return self.pairs

    def train_step(self, window):
        self.critic.update(window, lambda model, batch: critic_loss(self.generator, model, *batch))
        self.generator.update(window, lambda model, batch: generator_loss(model, self.critic, *batch))


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize("name", ENGINES)
def test_a_gan_equals_the_reference_across_a_resume(tmp_path, name):
    for steps in (2, 4):
        layout = LAYOUTS[name][1] | {"gradient_accumulation_steps": 2}
        run_ranks(2, fit, tmp_path, layout, steps=steps, trial=Gan, recipe={"shuffle": False, "max_grad_norm": 0})
    generator, critic, pairs = make_gan()
    turns, losses = [(toy.two_groups(critic), critic_loss), (toy.two_groups(generator), generator_loss)], []
    for start in (0, 8, 0, 8):
        for optimizer, loss in turns:
            optimizer.zero_grad()
            losses.append(loss(generator, critic, *torch.utils.data.default_collate(pairs[start : start + 8])) / 8)
            losses[-1].backward()
            optimizer.step()
    found = [line[key] for line in read_steps(tmp_path) for key in ("critic_loss", "generator_loss")]
    assert found == pytest.approx([loss.item() for loss in losses], rel=1e-5)
    assert_same_weights(final_weights(tmp_path), generator.state_dict())
    assert_same_weights(final_weights(tmp_path, "critic"), critic.state_dict())


def make_teacher():
    torch.manual_seed(5)
    return toy.Net(dropout=0.5)


def distance(student, teacher, batch):
    return (student(batch["ids"]) - teacher(batch["ids"])).square().mean((1, 2)).sum()


class Distillation(truestep.Trial):
    def __init__(self, context):
        self.teacher = context.wrap(make_teacher(), name="teacher")
        context.wrap(toy.make_net(), toy.two_groups)

    def train_data(self):
        return toy.make_examples(7)

    eval_data = train_data

    def loss(self, model, batch):
        return distance(model, self.teacher, batch)


@pytest.mark.parametrize("name", ENGINES)
def test_a_frozen_teacher_is_used_but_not_trained_or_saved(tmp_path, name):
    layout = LAYOUTS[name][1] | {"per_device_train_batch_size": 3}
    results = run_ranks(2, fit, tmp_path, layout, steps=3, trial=Distillation, recipe={"max_grad_norm": 0})
    student, teacher, batch = (
        toy.make_net(),
        make_teacher().eval(),
        torch.utils.data.default_collate(toy.make_examples(7)),
    )
    optimizer = toy.two_groups(student)
    for _ in range(3):
        optimizer.zero_grad()
        (distance(student, teacher, batch) / 7).backward()
        optimizer.step()
    assert_same_weights(final_weights(tmp_path), student.state_dict())
    assert results[0]["eval_loss"] == pytest.approx(distance(student, teacher, batch).item() / 7, rel=1e-5)
    assert [path.name for path in (tmp_path / "checkpoint-3/engines").iterdir()] == ["model"]
