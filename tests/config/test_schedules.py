"""The schedules against transformers' and DeepSpeed's own."""

import pytest
import torch

from truestep.config.recipe import Recipe
from truestep.engines.optim.schedules import build_schedule
from truestep.errors import UsageError

pytestmark = pytest.mark.quick

TOTAL = 20
CYCLE = {"cycle_min_lr": 0.01, "cycle_max_lr": 0.3, "cycle_first_step_size": 5}


def adam(rate):
    return torch.optim.Adam([torch.nn.Parameter(torch.zeros(1))], lr=rate)


def history(schedule, steps=TOTAL):
    """The rate and betas that each step uses."""
    used = []
    for _ in range(steps):
        group = schedule.optimizer.param_groups[0]
        used += [group["lr"], *group["betas"]]
        schedule.optimizer.step()
        schedule.step()
    return used


@pytest.mark.parametrize("warmup", [0, 3])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("linear", {}),
        ("cosine", {}),
        ("cosine", {"num_cycles": 1.5}),
        ("cosine_with_restarts", {"num_cycles": 2}),
        ("cosine_with_min_lr", {"min_lr": 0.02}),
        ("cosine_with_min_lr", {"min_lr_rate": 0.3}),
        ("polynomial", {"power": 2, "lr_end": 0.01}),
        ("constant_with_warmup", {}),
        ("inverse_sqrt", {}),
        ("warmup_stable_decay", {"num_decay_steps": 6}),
        ("warmup_stable_decay", {"num_decay_steps": 6, "num_stable_steps": 2, "warmup_type": "1-sqrt"}),
        ("warmup_stable_decay", {"num_decay_steps": 6, "warmup_type": "cosine", "decay_type": "1-sqrt"}),
        ("warmup_stable_decay", {"num_decay_steps": 6, "decay_type": "linear", "min_lr_ratio": 0.1}),
    ],
)
@pytest.mark.filterwarnings("ignore:Both num_training_steps")
def test_equal_to_transformers(name, arguments, warmup):
    from transformers import get_scheduler

    recipe = Recipe(learning_rate=0.1, lr_scheduler_type=name, lr_scheduler_kwargs=arguments, warmup_steps=warmup)
    expected = history(get_scheduler(name, adam(0.1), warmup, TOTAL, arguments))
    assert history(build_schedule(adam(0.1), recipe, TOTAL)) == pytest.approx(expected, rel=1e-12, abs=1e-15)


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("WarmupLR", {}),
        ("WarmupLR", {"warmup_min_lr": 0.01, "warmup_max_lr": 0.3, "warmup_num_steps": 5}),
        ("WarmupLR", {"warmup_num_steps": 1, "warmup_type": "linear"}),
        ("WarmupDecayLR", {"warmup_num_steps": 4, "total_num_steps": 15}),
        ("WarmupDecayLR", {"warmup_min_lr": 0.01, "warmup_max_lr": 0.3, "warmup_num_steps": 4, "total_num_steps": 20}),
        ("WarmupCosineLR", {"warmup_num_steps": 4, "total_num_steps": 15}),
        ("WarmupCosineLR", {"warmup_num_steps": 4, "total_num_steps": 20, "warmup_min_ratio": 0.2}),
        ("WarmupCosineLR", {"warmup_num_steps": 4, "total_num_steps": 20, "cos_min_ratio": 0.1}),
        ("LRRangeTest", {"lr_range_test_step_size": 3, "lr_range_test_step_rate": 2}),
        ("LRRangeTest", {"lr_range_test_min_lr": 0.2, "lr_range_test_step_size": 3, "lr_range_test_staircase": True}),
        ("OneCycle", CYCLE),
        ("OneCycle", CYCLE | {"cycle_second_step_size": 7, "cycle_first_stair_count": 2, "cycle_momentum": False}),
        ("OneCycle", CYCLE | {"decay_step_size": 2, "decay_lr_rate": 0.5, "decay_mom_rate": 0.01}),
    ],
)  # fmt: skip
def test_a_scheduler_block_equals_deepspeeds_class(resolve, name, params):
    from deepspeed.runtime import lr_schedules

    config = {"optimizer": {"type": "Adam", "params": {"lr": 0.1}}, "scheduler": {"type": name, "params": params}}
    recipe = resolve("", config).recipe
    expected = history(getattr(lr_schedules, name)(adam(0.1), **params))
    actual = history(build_schedule(adam(recipe.learning_rate), recipe, TOTAL))
    assert actual == pytest.approx(expected, rel=1e-12, abs=1e-15)


def test_a_ratio_of_warm_up_rounds_up():
    by_ratio, by_steps = Recipe(warmup_ratio=0.11), Recipe(warmup_steps=3)
    assert history(build_schedule(adam(0.1), by_ratio, TOTAL)) == history(build_schedule(adam(0.1), by_steps, TOTAL))


def test_cycling_momentum_resumes():
    recipe = Recipe(lr_scheduler_type="OneCycle", lr_scheduler_kwargs={"cycle_min_lr": 0, "cycle_first_step_size": 5})
    unbroken, resumed = (build_schedule(adam(0.1), recipe, TOTAL) for _ in range(2))
    history(unbroken, 3)
    resumed.load_state_dict(unbroken.state_dict())
    assert history(resumed)[1:] == history(unbroken)[1:]  # a scheduler's state never holds the current rate


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"lr_scheduler_type": "cosine", "lr_scheduler_kwargs": {"num_cycle": 1}}, "Did you mean num_cycles"),
        ({"lr_scheduler_type": "cosine", "lr_scheduler_kwargs": {"num_cycles": "x"}}, "num_cycles: it should be"),
        ({"lr_scheduler_type": "warmup_stable_decay"}, "num_decay_steps"),
        ({"lr_scheduler_type": "constant", "warmup_steps": 2}, "constant_with_warmup"),
    ],
)
def test_refusals(settings, words):
    with pytest.raises(UsageError, match=words):
        build_schedule(adam(0.1), Recipe(**settings), TOTAL)
