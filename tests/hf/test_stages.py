"""What scripts do between a Trainer's calls. transformers' Trainer on one process gives what is expected."""

import copy

import peft
import pytest
import torch
from safetensors.torch import load_file

from tests.hf.scripts import LAYOUTS, ZERO_3, assert_same, build, causal
from tests.support.ranks import run_ranks
from truestep.errors import UsageError

ZERO_2 = ZERO_3 | {"zero_optimization": {"stage": 2}}
SHARDED = LAYOUTS | {"zero2": {"deepspeed": ZERO_2}}
SHORT = {"max_steps": 2, "eval_strategy": "no"}


def trainer_on(library, layout, folder, make=causal, **arguments):
    split = {"per_device_train_batch_size": 4, **SHARDED[layout]} if library == "truestep" else {}
    return build(library, make, folder, folder / library, **SHORT | split | arguments)[0]


def saved(trainer):
    trainer.save_model()
    return load_file(f"{trainer.args.output_dir}/model.safetensors") if trainer.is_world_process_zero() else None


def in_stages(library, layout, folder):
    """Each of three trainers takes the same model."""
    first = trainer_on(library, layout, folder)
    scorer = type(first)(first.model, first.args, first.data_collator, eval_dataset=first.eval_dataset)
    losses = [scorer.evaluate()["eval_loss"]]
    first.train()
    type(first)(first.model, first.args, first.data_collator, first.train_dataset).train()
    return [*losses, scorer.evaluate()["eval_loss"]], saved(first)


def frozen_after_a_baseline(library, layout, folder):
    first = trainer_on(library, layout, folder)
    type(first)(first.model, first.args, first.data_collator, eval_dataset=first.eval_dataset).evaluate()
    first.model.model.layers[0].requires_grad_(False)
    first.evaluate()
    first.train()
    return saved(first)


def part_then_whole(library, layout, folder):
    first = trainer_on(library, layout, folder)
    first.optimizer = torch.optim.SGD(first.model.model.layers[1].parameters(), lr=0.1)
    first.evaluate()
    first.train()
    (second := type(first)(first.model, first.args, first.data_collator, first.train_dataset)).train()
    return saved(second)


def merged(library, layout, folder):
    def with_adapter(folder):
        script = causal(folder)
        torch.manual_seed(0)
        script.model = peft.get_peft_model(script.model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=16))
        return script

    (trainer := trainer_on(library, layout, folder, with_adapter)).train()
    trainer.model = trainer.model.merge_and_unload()
    return saved(trainer)


def reloaded(library, layout, folder):
    trainer = trainer_on(library, layout, folder)
    start = copy.deepcopy(trainer.model.state_dict())
    trainer.train()
    trainer.model.load_state_dict({name: (each + start[name]) / 2 for name, each in trainer.model.state_dict().items()})
    averaged = copy.deepcopy(saved(trainer))
    trainer.train()
    return averaged, saved(trainer)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("script", "layout"),
    [
        (in_stages, "zero2"),
        (in_stages, "zero3"),
        (frozen_after_a_baseline, "zero3"),
        (part_then_whole, "zero2"),
        (merged, "zero2"),
        (merged, "fsdp"),
        (reloaded, "zero2"),
    ],
)
def test_a_sharded_trainer_follows_what_the_script_does_to_its_model(tmp_path, script, layout):
    theirs = run_ranks(1, script, "transformers", layout, tmp_path)[0]
    assert_same(run_ranks(2, script, "truestep", layout, tmp_path)[0], theirs)


def rates_of_two_runs(folder):
    scheduler = {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 2, "total_num_steps": 4, "warmup_max_lr": 0.1}}
    trainer = trainer_on("truestep", "zero2", folder, max_steps=4, deepspeed=ZERO_2 | {"scheduler": scheduler})
    rates = []
    for _ in range(2):
        trainer.train()
        rates.append([line["learning_rate"] for line in trainer.state.log_history if "loss" in line])
    trainer.args.max_grad_norm = 7
    with pytest.raises(UsageError, match="max_grad_norm cannot change"):
        trainer.train()
    return rates


def test_each_call_has_its_own_schedule_and_a_change_that_comes_too_late_is_refused(tmp_path):
    first, second = run_ranks(1, rates_of_two_runs, tmp_path)[0]
    assert first == second and max(second) > 0


def lean_twice(folder):
    def lean(folder):
        return causal(folder, more={"master_weights": False})

    trainer = trainer_on("truestep", "ddp", folder, lean, bf16=True, optim="adamw_torch", learning_rate=0.01)
    for _ in range(2):
        trainer.train()
    return {int(trainer.optimizer.state[each]["step"]) for each in trainer.model.parameters()}


def test_a_lean_trainer_goes_on_with_its_optimizer(tmp_path):
    assert run_ranks(1, lean_twice, tmp_path) == [{4}]
