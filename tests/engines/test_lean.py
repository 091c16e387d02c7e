"""Training without master weights and with 8-bit moments, against plain PyTorch and bitsandbytes' own optimizer."""

import functools
import json

import pytest
import torch
from torch import nn

import truestep
from tests.engines.test_step import TWO_RANKS
from tests.support import toy
from tests.support.jobs import read_steps
from tests.support.ranks import ON_CUDA, run_ranks
from tests.support.reference import assert_same_weights
from truestep.checkpoint.reader import Checkpoint
from truestep.engines.optim import adamw_8bit, relay
from truestep.engines.optim.optimizers import build_optimizer
from truestep.engines.optim.rounding import round_stochastically
from truestep.engines.state import Piece, local
from truestep.errors import UsageError

pytestmark = pytest.mark.gpu
DEVICE = "cuda" if ON_CUDA else "cpu"
LEAN = {"master_weights": False, "mixed_precision": "bf16"}
SHAPES = {"matrix": (37, 131), "vector": (4099,), "small": (5,), "table": (2403, 300)}


class Slopes(nn.Module):
    def __init__(self, shapes=SHAPES):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.randn(shape, generator=generator).bfloat16().float()))

    def forward(self, examples):
        """An example's gradient is small whole numbers, which add up exactly in bf16 in any order."""
        total = 0
        for parameter in self.parameters():
            places = torch.arange(parameter.numel(), device=parameter.device).view_as(parameter)
            total = total + sum((parameter.float() * ((places * (n + 1)) % 7 - 3)).sum() for n in examples)
        return total


class SlopesTrial(truestep.Trial):
    def __init__(self, context):
        self.engine = context.wrap(Slopes(), context.recipe_optimizer)

    def train_data(self):
        return list(range(16))

    def loss(self, model, batch):
        return model(batch)


def fit(folder, layout, optim, steps):
    recipe = {"optim": optim, "learning_rate": 1e-3, "weight_decay": 0.1, "max_grad_norm": 0, "global_batch_size": 4}
    toy.fit(folder, layout | {"per_device_train_batch_size": 1}, steps=steps, trial=SlopesTrial, recipe=recipe)


def through(folder, layouts, optim, first, changes):
    relay.ROUND_ELEMENTS.update(cpu=5000, cuda=5000)
    for step, layout in enumerate(layouts, first):
        fit(folder, layout | changes, optim, step)


def stored_state(folder, step):
    engine, state = Checkpoint(folder / f"checkpoint-{step}").engine("model"), {}
    for name, entry in engine.tensors.items():
        state[name] = engine.weight(name, engine.dtype(name))
        for kind, described in engine.optimizer_state(name).items():
            if "value" not in described:
                shape, dtype = described.get("shape", entry["shape"]), getattr(torch, described["dtype"])
                state[f"{name} {kind}"] = torch.empty(shape, dtype=dtype).flatten()
                engine.read_into(Piece(name, kind, 0, state[f"{name} {kind}"]))
    return state


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize(("optim", "changes"), [("adamw_8bit", LEAN), ("adagrad", LEAN), ("adamw_8bit", {})])
def test_a_run_that_changes_its_layout_at_every_step_stores_what_one_process_does(tmp_path, optim, changes):
    # A CPU's kernels round otherwise than a GPU's, so offload is compared only where all is on the CPU.
    layouts = [layout for name, layout in TWO_RANKS.items() if not (ON_CUDA and "offload" in name)]
    last = len(layouts) + 1
    run_ranks(2, through, tmp_path / "moved", layouts, optim, 1, changes)
    run_ranks(1, fit, tmp_path / "moved", changes, optim, last)
    run_ranks(1, fit, tmp_path / "alone", changes, optim, last)
    found, expected = (stored_state(tmp_path / name, last) for name in ("moved", "alone"))
    assert_same_weights(found, expected, tolerance=0)
    assert {found[name].dtype for name in SHAPES} == {torch.bfloat16 if changes else torch.float32}
    assert not torch.equal(found["matrix"].float(), Slopes().matrix)
    if optim == "adamw_8bit":
        assert (found["matrix exp_avg"].dtype, found["small exp_avg"].dtype) == (torch.uint8, torch.float32)


def compare_with_bitsandbytes():
    import bitsandbytes

    adamw_8bit._CHUNK_ELEMENTS.update(cpu=1024, cuda=1024)
    shapes = SHAPES | {"table": (2048, 256)}
    ours, theirs = Slopes(shapes).to(DEVICE), Slopes(shapes).to(DEVICE)
    recipe = truestep.Recipe(optim="adamw_8bit", learning_rate=0.01, weight_decay=0.1, adam_beta2=0.99)
    peer = bitsandbytes.optim.AdamW8bit(theirs.parameters(), 0.01, betas=(0.9, 0.99), weight_decay=0.1)
    for model, optimizer in ((ours, build_optimizer(ours, recipe)), (theirs, peer)):
        for step in range(5):
            model([step, step + 2]).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(ours.state_dict(), theirs.state_dict(), tolerance=0)


def test_the_8_bit_step_is_bitsandbytes_own():
    run_ranks(1, compare_with_bitsandbytes)


def rare_tokens_updates():
    """Every other row's gradient is 10,000 times smaller. Returns both optimizers' moves of those rows."""
    moves, scale = [], torch.tensor([1.0, 1e-4], device=DEVICE).repeat(1200)[:, None]
    for optim in ("adamw_8bit", "adamw"):
        table = nn.Embedding.from_pretrained(torch.zeros(2400, 300, device=DEVICE), freeze=False)
        optimizer = build_optimizer(table, truestep.Recipe(optim=optim, learning_rate=1.0))
        for step in range(8):
            draws = torch.randn(2400, 300, generator=torch.Generator().manual_seed(step))
            table.weight.grad = (1 + draws).to(DEVICE) * scale
            optimizer.step()
        moves.append(table.weight.detach()[1::2].cpu())
    return moves


def test_a_rare_tokens_row_moves_as_under_adamw():
    ((found, expected),) = run_ranks(1, rare_tokens_updates)
    assert (found - expected).norm() < 0.05 * expected.norm()


def rounded(values, seed):
    return round_stochastically(values.to(DEVICE, copy=True), seed).float().cpu()


def check_rounding():
    values = torch.randn(2**18 + 1000, generator=torch.Generator().manual_seed(0))
    exact, once = values.bfloat16().float(), rounded(values, 1)
    assert torch.equal(rounded(exact, 1), exact)
    assert ((once - values).abs() < values.abs() * 2**-7).all()
    assert torch.equal(once, round_stochastically(values.clone(), 1).float())  # on any device
    assert torch.equal(rounded(values[:77], 1), once[:77]) and not torch.equal(rounded(values, 2), once)
    for share in (1 / 1024, 0.125, 0.75):  # of the spacing above 1
        for sign in (1, -1):
            value = sign * (1 + share * 2**-7)
            assert rounded(torch.full((2**19,), value), 5).double().mean() == value


def test_rounding_takes_a_neighbour_and_has_no_bias():
    run_ranks(1, check_rounding)


class Line(truestep.Trial):
    """Weights near 1.5, where bf16's spacing is 2**-7, and targets that lie 0.25 from them."""

    def __init__(self, context):
        model = nn.Linear(64, 64, bias=False)
        nn.init.constant_(model.weight, 1.5)
        context.wrap(model, context.recipe_optimizer)

    def train_data(self):
        return [0]

    def loss(self, model, batch):
        return (model.weight.float() - 1.75).square().sum()


def falls(folder):
    for name, layout, optim in (("fp32", {}, "adamw"), ("lean", LEAN, "adamw"), ("8bit", LEAN, "adamw_8bit")):
        recipe = {"optim": optim, "learning_rate": 2**-7 / 10, "global_batch_size": 1}
        toy.fit(folder / name, layout, steps=60, trial=Line, recipe=recipe)


def test_updates_of_a_tenth_of_the_spacing_are_not_lost(tmp_path):
    run_ranks(1, falls, tmp_path)
    fall = {path.name: read_steps(path)[0]["loss"] - read_steps(path)[-1]["loss"] for path in tmp_path.iterdir()}
    assert fall["fp32"] > 50
    assert [fall["lean"], fall["8bit"]] == pytest.approx([fall["fp32"]] * 2, rel=0.05)


class Watched(toy.ToyTrial):
    """Notes the types of what the engine holds between two micro-batches."""

    def __init__(self, context, **options):
        super().__init__(context, **options)
        self.result = set()

    def loss(self, model, batch):
        stepped = [each for group in self.engine.stepped.param_groups for each in group["params"]]
        tensors = [*model.parameters(), *stepped]
        self.result |= {local(each).dtype for tensor in tensors for each in (tensor, tensor.grad) if each is not None}
        return super().loss(model, batch)


def fit_toys(folder):
    options = {"steps": 6, "trial": Watched, "recipe": {"shuffle": False}}
    layouts = {name: layout | LEAN | {"per_device_train_batch_size": 1} for name, layout in TWO_RANKS.items()}
    return [toy.fit(folder / name, layout, **options) for name, layout in layouts.items()]


def test_every_engine_holds_only_bf16_and_follows_plain_pytorch(tmp_path):
    assert run_ranks(2, fit_toys, tmp_path)[0] == [{torch.bfloat16}] * len(TWO_RANKS)
    _, lines = toy.reference(6)
    for name in TWO_RANKS:
        assert toy.figures(tmp_path / name, lines[0])[:6] == [pytest.approx(line, rel=0.05) for line in lines], name


def switch_master_weights(folder):
    for steps, layout in ((2, {"mixed_precision": "bf16"}), (4, LEAN), (6, {})):
        toy.fit(folder, layout, steps=steps, recipe={"shuffle": False})


def test_a_resume_may_drop_the_master_weights_and_take_them_up_again(tmp_path):
    run_ranks(1, switch_master_weights, tmp_path)
    losses = [line["loss"] for line in toy.reference(6)[1]]
    assert [line["loss"] for line in read_steps(tmp_path)] == pytest.approx(losses, rel=0.02)
    assert json.loads((tmp_path / "run.json").read_text())["layout"]["master_weights"] is True


class Images(truestep.Trial):
    def __init__(self, context):
        layers = nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Flatten(), nn.LayerNorm(12), nn.Linear(12, 1)
        context.wrap(nn.Sequential(*layers).to(memory_format=torch.channels_last), context.recipe_optimizer)

    def train_data(self):
        return list(torch.randn(8, 2, 3, 3))

    def loss(self, model, batch):
        return (model(batch).float() - 1).square().sum()


def test_convolutions_and_running_statistics(tmp_path):
    run_ranks(1, toy.fit, tmp_path, LEAN, trial=Images, recipe={"learning_rate": 0.01})
    assert read_steps(tmp_path)[-1]["loss"] < 0.2 * read_steps(tmp_path)[0]["loss"]


def test_what_adding_up_in_bf16_costs():
    """The manual's figures: the error of a sum of so many micro-batches' gradients, as a share of it."""
    generator = torch.Generator().manual_seed(0)
    for count, limit in ((8, 0.004), (64, 0.011), (512, 0.03)):
        gradients = torch.randn(count, 4096, generator=generator).bfloat16()
        exact = gradients.double().sum(0)
        assert (functools.reduce(torch.add, gradients) - exact).norm() < limit * exact.norm()


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ({"mixed_precision": "fp16"}, "needs .*bf16"),
        ({"mixed_precision": "no"}, "needs .*bf16"),
        ({"offload_optimizer_device": "nvme"}, "cannot offload to NVMe"),
    ],
)
def test_what_cannot_go_without_master_weights_is_refused(layout, cause):
    with pytest.raises(UsageError, match=cause):
        truestep.Layout(master_weights=False, **layout)
