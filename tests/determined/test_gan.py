"""Two engines, each with its own loss."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn.functional import softplus

import truestep
from tests.determined.trials import adam, assert_refused, examples, fit, fit_all, initialize, sgd, weights
from tests.support.ranks import run_ranks
from tests.support.reference import assert_same_weights


def models():
    torch.manual_seed(3)
    return [
        nn.Sequential(nn.Linear(inputs, 7), nn.Tanh(), nn.Linear(7, outputs)) for inputs, outputs in ((5, 3), (3, 1))
    ]


def discriminator_loss(discriminator, real, fake):
    real_scores, fake_scores = discriminator(torch.cat([real, fake.detach()])).chunk(2)
    return softplus(-real_scores).mean() + softplus(fake_scores).mean()


class GAN(truestep.DeepSpeedTrial):
    def __init__(self, context, *, scale=1, **engine):
        self.context, self.scale = context, scale
        self.generator, self.discriminator = (context.wrap_model_engine(initialize(m, **engine)) for m in models())
        assert context.models == [self.generator, self.discriminator]

    def build_training_data_loader(self):
        return truestep.DataLoader(examples(), self.context.get_train_micro_batch_size_per_gpu())

    @contextlib.contextmanager
    def critic(self):
        self.discriminator.requires_grad_(False)
        yield self.discriminator.module  # and it is still frozen when a checkpoint is taken

    def train_batch(self, dataloader_iter, epoch_idx, batch_idx):
        _, noise, real = self.context.to_device(next(dataloader_iter))
        fake = self.generator(noise)
        self.discriminator.requires_grad_(True)
        self.discriminator.backward(discriminator_loss(self.discriminator, real, fake))
        with self.critic() as critic:
            self.generator.backward(loss := self.scale * softplus(-critic(fake)).mean())
        self.discriminator.step()
        self.generator.step()
        return loss


def reference(steps, optimizer, *, alternating=False):
    generator, discriminator = models()
    optimizers = [optimizer(list(model.parameters())) for model in (generator, discriminator)]
    _, noise, real = examples().tensors
    for step in range(steps):
        rows = torch.arange(8 * step, 8 * step + 8) % 40
        fake = generator(noise[rows])
        for each in optimizers:
            each.zero_grad()
        discriminator_loss(discriminator, real[rows], fake).backward()
        if alternating:
            optimizers[1].step()
        softplus(-discriminator(fake)).mean().backward(inputs=list(generator.parameters()))
        for each in optimizers[: 1 if alternating else 2]:
            each.step()
    return generator.state_dict(), discriminator.state_dict()


def assert_equals(folder, expected):
    for found, state in zip((weights(folder), weights(folder / "model-model_2")), expected, strict=True):
        assert_same_weights(found, state)


class Unfrozen(GAN):
    """On DeepSpeed alone, this is silently wrong on some stages and fails on the others."""

    def critic(self):
        return contextlib.nullcontext(self.discriminator)


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize(("stage", "optimizer"), [(0, sgd), (1, sgd), (2, adam), (3, sgd)])
def test_both_engines_equal_one_process_through_a_resume(tmp_path, stage, optimizer):
    run = {"stage": stage, "optimizer": optimizer}
    run_ranks(2, fit_all, (tmp_path, 3, run | {"trial": GAN}), (tmp_path, 6, run | {"trial": Unfrozen}))
    assert_equals(tmp_path, reference(6, optimizer))


def test_the_generators_loss_has_no_part_in_the_discriminators_update(tmp_path):
    run_ranks(2, fit_all, *((tmp_path / str(k), 1, {"trial": Unfrozen, "stage": 1, "scale": k}) for k in (1, 1000)))
    assert_same_weights(*(weights(tmp_path / name / "model-model_2") for name in ("1", "1000")), tolerance=0)
    assert not torch.allclose(*(weights(tmp_path / name)["0.weight"] for name in ("1", "1000")))


class Alternating(GAN):
    """As GANs are usually written: nothing is frozen, and `zero_grad` is meant to clear what has leaked."""

    def train_batch(self, dataloader_iter, epoch_idx, batch_idx):
        _, noise, real = self.context.to_device(next(dataloader_iter))
        self.discriminator.zero_grad()
        fake = self.generator(noise)
        self.discriminator.backward(discriminator_loss(self.discriminator, real, fake))
        self.discriminator.step()
        self.generator.zero_grad()
        self.generator.backward(loss := softplus(-self.discriminator(fake)).mean())
        self.generator.step()
        return loss


def test_alternating_steps_with_zero_grad(tmp_path):
    run_ranks(2, fit_all, *((tmp_path / str(n), 4, {"trial": Alternating, "micro": 4, "stage": n}) for n in range(4)))
    for stage in range(4):
        assert_equals(tmp_path / str(stage), reference(4, sgd, alternating=True))
    assert_refused(2, fit, tmp_path / "accumulating", 2, Alternating, saying=["`zero_grad`", "Remove the call"])


class OneLoss(GAN):
    def train_batch(self, dataloader_iter, epoch_idx, batch_idx):
        self.generator.backward(
            loss := self.discriminator(self.generator(next(dataloader_iter)[1].to(self.context.device))).mean()
        )
        self.discriminator.step()
        self.generator.step()
        return loss


def test_an_engine_without_a_loss_of_its_own_is_refused(tmp_path):
    assert_refused(2, fit, tmp_path, 2, OneLoss, stage=1, saying=["steps 'model_2' without", "into one engine"])
