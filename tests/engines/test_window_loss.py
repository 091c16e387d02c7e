"""A loss of the whole step, against plain PyTorch on whole batches."""

import pytest
import torch
from torch import nn

from tests.engines.test_step import TWO_RANKS, assert_as_reference, each_with, fit_each
from tests.support import toy
from tests.support.jobs import read_steps
from tests.support.ranks import run_ranks
from truestep.errors import TrialError

pytestmark = pytest.mark.gpu
EXAMPLES, BATCH = 13, 6  # the last step has one example, and so a rank with none


def make_net(dropout=0.0):
    net = toy.make_net(dropout)
    net.sharpness = nn.Parameter(torch.tensor([2.0]))  # which only the window's loss reads
    return net


def rows_of(model, batch):
    logits = model(batch["ids"]).float()
    return {"first": logits[:, :3].mean(1), "second": logits[:, 3:].mean(1), "parity": batch["number"] % 2}


def contrastive(model, rows):
    first, second = (nn.functional.normalize(rows[name], dim=1) for name in ("first", "second"))
    scores = first @ second.T * model.sharpness.float() + (rows["parity"][:, None] == rows["parity"])
    return nn.functional.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


class Contrastive(toy.ToyTrial):
    def __init__(self, context, dropout=0.0):
        self.examples, self.result = toy.make_examples(EXAMPLES), []
        self.engine = context.wrap(make_net(dropout), toy.plain_sgd)

    def eval_data(self):
        return None

    def loss(self, model, batch):
        rows = rows_of(model, batch)
        self.result.append((torch.is_grad_enabled(), batch["number"].tolist(), rows["first"].detach().cpu()))
        return rows | {"tokens": toy.summed_loss(model, batch)}

    def window_loss(self, model, rows):
        return contrastive(model, rows)


def reference(steps):
    model, rows, lines = make_net(), toy.make_examples(EXAMPLES), []
    optimizer = toy.plain_sgd(model)
    for step in range(steps):
        batch = torch.utils.data.default_collate(rows[step % 3 * BATCH :][:BATCH])
        window = contrastive(model, rows_of(model, batch))
        (loss := window + toy.summed_loss(model, batch) / (batch["labels"] != -100).sum()).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), torch.inf)
        lines.append({"loss": loss.item(), "loss_window": window.item(), "grad_norm": norm.item()})
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict(), lines


OPTIONS = {"trial": Contrastive, "recipe": {"global_batch_size": BATCH, "shuffle": False, "max_grad_norm": 0}}


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize("size", [2, None], ids=["in parts", "at once"])
def test_the_step_is_that_of_the_whole_batch_on_every_engine(tmp_path, size):
    layouts = each_with(per_device_train_batch_size=size, gradient_checkpointing=bool(size))
    calls = run_ranks(2, fit_each, tmp_path, layouts, steps=4, **OPTIONS)[0]
    for name in layouts:
        assert_as_reference(tmp_path / name, reference(4))
        assert all(with_gradients for with_gradients, _, _ in calls[name]) == (size is None)


def test_both_passes_draw_the_same_masks_and_the_first_micro_batch_runs_once(tmp_path):
    layout = {"per_device_train_batch_size": 2}
    calls = run_ranks(1, toy.fit, tmp_path, layout, steps=1, trial_options={"dropout": 0.5}, **OPTIONS)[0]
    assert [with_gradients for with_gradients, _, _ in calls] == [False, False, True, True, True]
    for (_, numbers, rows), (_, again, rows_again) in zip(calls[:2], calls[3:], strict=True):
        assert numbers == again and torch.equal(rows, rows_again)


def test_in_bf16_the_gradient_keeps_its_size(tmp_path):
    layouts = each_with(
        {name: TWO_RANKS[name] for name in ("ddp", "zero2")}, per_device_train_batch_size=1, mixed_precision="bf16"
    )
    run_ranks(2, fit_each, tmp_path, layouts, steps=1, **OPTIONS)
    for name in layouts:
        assert read_steps(tmp_path / name)[0]["grad_norm"] == pytest.approx(reference(1)[1][0]["grad_norm"], rel=0.03)


class Scaled(Contrastive):
    """As fp16 scales a loss, which this CPU may not have."""

    def __init__(self, context):
        from truestep.engines.gradients import LossScaler

        super().__init__(context)
        self.engine.loss_scaler = LossScaler()


def test_a_loss_scale_reaches_the_rows_once(tmp_path):
    run_ranks(2, toy.fit, tmp_path, {"per_device_train_batch_size": 1}, steps=2, **OPTIONS | {"trial": Scaled})
    assert_as_reference(tmp_path, reference(2))


class WithoutRows(Contrastive):
    def loss(self, model, batch):
        return toy.summed_loss(model, batch)


def test_a_window_loss_without_rows_is_refused(tmp_path):
    with pytest.raises(TrialError, match="must return a mapping that has a tensor of rows"):
        run_ranks(1, toy.fit, tmp_path, steps=1, trial=WithoutRows)
