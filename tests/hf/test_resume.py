"""A script's run resumes on any layout, from its own checkpoints or from those of transformers' Trainer."""

import json
import multiprocessing
import os
import shutil
import signal

import pytest
import torch
import transformers

from tests.hf.scripts import LAYOUTS, SCRIPTS, assert_same, build, make_models, masked, outcome, padding
from tests.support.ranks import run_ranks
from truestep.errors import Interrupted, UsageError

ADAM = {"optim": "adamw_torch", "adam_epsilon": 1e-3, "learning_rate": 1e-2, "warmup_steps": 2, "logging_steps": 3}
SAVING = {"save_strategy": "steps", "save_steps": 2}


def train(library, name, folder, output, resume=None, callbacks=None, **arguments):
    trainer, script = build(library, SCRIPTS.get(name, name), folder, folder / output, callbacks, **ADAM | arguments)
    trainer.train(resume)
    found = outcome(trainer, script)
    return found and found | {"history": found["history"][:-1]}  # whose train_loss is of this call's steps


@pytest.mark.parametrize(
    ("name", "layout", "writers"), [("images", "zero3", 1), ("lora", "fsdp", 1), ("causal", "ddp", 2)]
)
def test_a_checkpoint_of_transformers_resumes_with_its_optimizer_schedule_and_order(tmp_path, name, layout, writers):
    run_ranks(1, SCRIPTS[name], tmp_path) if writers > 1 else None
    short = {"max_steps": 2} if writers > 1 else {}
    options = SAVING | {
        "per_device_train_batch_size": 8 // writers,
        "lr_scheduler_type": "constant_with_warmup",
        "logging_steps": 2,
    }
    run_ranks(writers, train, "transformers", name, tmp_path, "run", **options | short)
    options["per_device_train_batch_size"] = 8
    theirs = run_ranks(1, train, "transformers", name, tmp_path, "unbroken", **options)[0]
    options |= LAYOUTS[layout] | {"per_device_train_batch_size": 4}
    ours = run_ranks(2, train, "truestep", name, tmp_path, "run", tmp_path / "run/checkpoint-2", **options)[0]
    assert_same(ours, theirs)
    assert (tmp_path / "run/checkpoint-2/optimizer.pt").exists() and (
        tmp_path / "run/checkpoint-6/manifest.json"
    ).exists()
    assert writers > 1 or (tmp_path / "run/set-aside-checkpoint-6/optimizer.pt").exists()


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def refusals(folder):
    train("transformers", "causal", folder, "run", **SAVING)
    with pytest.raises(UsageError, match=r"An epoch had 3 steps .* and has 6 here"):
        train("truestep", "causal", folder, "run", True, per_device_train_batch_size=4)
    with pytest.raises(UsageError, match=r"optimizer .* is of another kind"):
        train("truestep", "causal", folder, "run", True, optim="sgd")
    torch.save({"state": RunsCode(str(folder / "ran"))}, folder / "run/checkpoint-6/optimizer.pt")
    with pytest.raises(UsageError, match="holds more than tensors"):
        train("truestep", "causal", folder, "run", True)
    with pytest.raises(UsageError, match="No valid checkpoint"):
        train("truestep", "causal", folder, "empty", True)


def test_a_checkpoint_that_does_not_fit_is_refused_and_nothing_in_it_is_run(tmp_path):
    run_ranks(1, refusals, tmp_path)
    assert not (tmp_path / "ran").exists()
    assert sorted(path.name for path in (tmp_path / "run").glob("*checkpoint*")) == [
        f"checkpoint-{n}" for n in (2, 4, 6)
    ]


class Preempts(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 3 and state.is_world_process_zero:  # an evaluation is due
            os.kill(os.getpid(), signal.SIGTERM)


def best_step(folder, resume):
    options = {"max_steps": 3, "eval_strategy": "steps", "eval_steps": 3, "metric_for_best_model": "loss"}
    trainer, _ = build("truestep", SCRIPTS["sequences"], folder, folder / "run", [Preempts], **options)
    trainer.train(resume)
    return trainer.state.best_global_step


def test_an_evaluation_that_a_resume_makes_up_for_counts_towards_the_best(tmp_path):
    with pytest.raises(Interrupted, match="at step 3"):
        run_ranks(1, best_step, tmp_path, None)
    assert run_ranks(1, best_step, tmp_path, True) == [3]
    (tmp_path / "run/checkpoint-3/state.json").write_text("damaged")
    with pytest.raises(UsageError, match=r"no valid checkpoint.*or call train\(\) without"):
        run_ranks(1, best_step, tmp_path, True)


def masking_with_its_own_generator(folder):
    multiprocessing.current_process().name = "MainProcess"  # as under a launcher, which the collator looks for
    script = masked(folder)
    script.collator = padding("ForLanguageModeling", mlm_probability=0.4, seed=7)
    return script


def test_a_stopped_run_resumes_on_another_layout_with_the_same_masks(tmp_path):
    script = masking_with_its_own_generator
    unbroken = run_ranks(1, train, "truestep", script, tmp_path, "unbroken")[0]
    with pytest.raises(Interrupted, match="at step 3"):
        run_ranks(
            2, train, "truestep", script, tmp_path, "run", None, [Preempts], per_device_train_batch_size=4, fsdp=True
        )
    assert_same(
        run_ranks(
            1, train, "truestep", script, tmp_path, "run", True, per_device_train_batch_size=2, dataloader_num_workers=1
        )[0],
        unbroken,
    )


def again_and_again(folder):
    make_models(folder)
    run, previous = folder / "run", folder / "run/_previous_run"

    def steps(path):
        return sorted(
            json.loads(each.read_text())["global_step"] for each in path.glob("checkpoint-*/trainer_state.json")
        )

    first = train("truestep", "sequences", folder, "run", **SAVING, save_total_limit=2)
    assert_same(train("truestep", "sequences", folder, "run", True, **SAVING)["weights"], first["weights"])
    with pytest.raises(UsageError, match=r"learning_rate was 0.01.*call train\(\) without resume_from_checkpoint"):
        train("truestep", "sequences", folder, "run", True, learning_rate=0.5)
    shutil.copy(__file__, run / "notes.txt")
    train("truestep", "sequences", folder, "run", learning_rate=0.5, max_steps=1)
    train("truestep", "sequences", folder, "run", max_steps=1, **SAVING)
    assert (steps(run), steps(previous)) == ([1], [4, 6])
    train("truestep", "sequences", folder, "run", max_steps=2, **SAVING)
    assert (steps(run), steps(previous)) == ([2], [1, 4, 6])
    assert (run / "notes.txt").exists() and not list(run.glob("set-aside*"))


def test_a_new_run_keeps_the_last_ones_checkpoints_and_the_users_files(tmp_path):
    run_ranks(1, again_and_again, tmp_path)


class LosesTheBest(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 5:
            shutil.rmtree(state.best_model_checkpoint)


def lose_the_best(folder):
    options = SAVING | {"eval_strategy": "steps", "eval_steps": 2, "learning_rate": 0.0}
    options |= {"metric_for_best_model": "loss"}
    with pytest.raises(UsageError, match="checkpoint-2, is gone"):
        train("truestep", "causal", folder, "run", None, [LosesTheBest], load_best_model_at_end=True, **options)
    train("truestep", "causal", folder, "run", True, **options)


def test_the_last_model_does_not_stand_in_for_a_best_one_that_is_gone(tmp_path):
    run_ranks(1, lose_the_best, tmp_path)
