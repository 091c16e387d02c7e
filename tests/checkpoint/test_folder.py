"""What may happen to a run's folder: damage, a full disk, a second run, the same command again."""

import collections
import json
import math
import os
import resource
import signal
import time

import numpy as np
import pytest
import torch

import truestep
from tests.support import toy
from tests.support.jobs import read_json, read_steps
from tests.support.ranks import finish_saving, run_ranks, try_ranks
from tests.support.reference import assert_same_weights
from tests.support.toy import ToyTrial, final_weights, fit
from truestep import Batch
from truestep.checkpoint.codec import decode, encode
from truestep.errors import CheckpointError, TrialError, UsageError

IN_ORDER = {"shuffle": False}
ZERO2 = {"zero_stage": 2}


def checkpoints(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("checkpoint-*"))


def snapshot(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-2] ^= 1
    path.write_bytes(content)


SHARD = "engines/model/rank1-0.safetensors"
DAMAGES = {
    "truncated": lambda path: os.truncate(path / SHARD, 100),
    "altered": lambda path: flip_a_bit(path / SHARD),
    "missing": lambda path: (path / SHARD).unlink(),
    "state": lambda path: flip_a_bit(path / "state.json"),
    "manifest": lambda path: (path / "manifest.json").write_text("{"),
}


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_checkpoint_is_named_and_skipped(tmp_path, damage):
    run_ranks(2, fit, tmp_path, ZERO2, steps=4, recipe=IN_ORDER, checkpoint_period=Batch(2))
    DAMAGES[damage](tmp_path / "checkpoint-4")
    outcomes = try_ranks(2, fit, tmp_path, steps=6, recipe=IN_ORDER, checkpoint_period=Batch(2))
    assert [outcome.error for outcome in outcomes] == [None, None]
    assert "checkpoint-4 is damaged" in outcomes[0].output
    assert f"Resuming from {tmp_path / 'checkpoint-2'}" in outcomes[0].output
    assert (tmp_path / "set-aside-checkpoint-4").is_dir()
    assert [line["step"] for line in read_steps(tmp_path)] == [1, 2, 3, 4, 5, 6]
    assert_same_weights(final_weights(tmp_path), toy.reference(6)[0])


def test_with_no_sound_checkpoint_the_run_does_not_silently_restart(tmp_path):
    run_ranks(2, fit, tmp_path, steps=2)
    flip_a_bit(tmp_path / "checkpoint-2" / SHARD)
    before = snapshot(tmp_path)
    with pytest.raises(UsageError, match="no valid checkpoint"):
        run_ranks(1, fit, tmp_path, steps=4)
    assert snapshot(tmp_path) == before


class TroubleInSave(ToyTrial):
    def __init__(self, context, trouble):
        super().__init__(context)
        self.trouble = trouble

    def state_dict(self):
        if self.context.step == 4 and self.context.distributed.rank == 1:
            finish_saving()
            if self.trouble == "exit":
                os._exit(3)
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))  # to a writer, a full disk
        return {}


@pytest.mark.parametrize("trouble", ["exit", "full disk"])
def test_a_failed_save_leaves_the_one_kept_checkpoint(tmp_path, trouble):
    options = {"steps": 6, "recipe": IN_ORDER, "checkpoint_period": Batch(2), "save_total_limit": 1}
    outcomes = try_ranks(2, fit, tmp_path, trial=TroubleInSave, trial_options={"trouble": trouble}, **options)
    assert checkpoints(tmp_path) == [2]
    if trouble == "full disk":
        assert isinstance(outcomes[0].error, CheckpointError)
        assert "checkpoint-4: on rank 1" in str(outcomes[0].error)
        assert "Earlier checkpoints are intact" in str(outcomes[0].error)
    run_ranks(2, fit, tmp_path, **options)
    assert checkpoints(tmp_path) == [6]
    assert not list(tmp_path.glob(".*"))
    assert_same_weights(final_weights(tmp_path), toy.reference(6)[0])


def fit_with_a_slow_disk(*args, **options):
    from truestep.checkpoint import writer

    save_file = writer.save_file
    writer.save_file = lambda *args: time.sleep(0.3) or save_file(*args)
    return fit(*args, **options)


def test_a_save_in_the_background_holds_the_step_it_is_named_for(tmp_path):
    run_ranks(1, fit_with_a_slow_disk, tmp_path / "run", steps=4, recipe=IN_ORDER, checkpoint_period=Batch(2))
    run_ranks(1, fit, tmp_path / "again", steps=3, recipe=IN_ORDER, latest_checkpoint=tmp_path / "run/checkpoint-2")
    assert_same_weights(final_weights(tmp_path / "again"), toy.reference(3)[0])


class Scored(ToyTrial):
    def metrics(self, results):
        return {"score": [0, 1, 5, 2, 3, 4, 1][self.context.step]}


def test_the_best_checkpoint_is_kept_and_becomes_the_model(tmp_path):
    options = {"validation_period": Batch(1), "checkpoint_period": Batch(1), "save_total_limit": 2, "trial": Scored}
    options |= {"metric_for_best_model": "score", "load_best_model_at_end": True, "recipe": IN_ORDER}
    try_ranks(2, fit, tmp_path, ZERO2, steps=6, callbacks=[toy.SignalAt(4)], **options)
    results = run_ranks(1, fit, tmp_path, steps=6, **options)
    assert checkpoints(tmp_path) == [2, 6]
    assert results[0]["eval_score"] == read_json(tmp_path / "eval_results.json")["eval_score"] == 5
    assert_same_weights(final_weights(tmp_path), toy.reference(2)[0])


def test_a_finished_run_changes_nothing_and_a_changed_one_is_refused(tmp_path):
    first = run_ranks(1, fit, tmp_path, steps=3)
    before = snapshot(tmp_path)
    outcomes = try_ranks(2, fit, tmp_path, ZERO2, steps=3)
    assert "already finished" in outcomes[0].output
    assert outcomes[1].value == first[0]
    refusals = [
        ({"recipe": {"seed": 1}}, "seed was 42, and is 1"),
        ({"recipe": {"global_batch_size": 4}}, "global_batch_size was 8, and is 4"),
        ({"trial_options": {"examples": 39}}, "training examples was 40, and is 39"),
        ({"trial_options": {"optimizer": toy.plain_sgd}}, "optimizer is AdamW, and here it is SGD"),
        ({"steps": 2}, "Cannot shorten"),
    ]
    for changes, message in refusals:
        with pytest.raises(UsageError, match=message):
            run_ranks(1, fit, tmp_path, **{"steps": 5} | changes)
    assert snapshot(tmp_path) == before


class Renamed(ToyTrial):
    def __init__(self, context):
        self.examples = toy.make_examples(40)
        context.wrap(toy.make_net(), toy.two_groups, name="other")


def test_a_checkpoint_of_other_engines_is_refused(tmp_path):
    run_ranks(1, fit, tmp_path, steps=1)
    with pytest.raises(TrialError, match=r"holds the engines \['model'\], and this trial wrapped \['other'\]"):
        run_ranks(2, fit, tmp_path, trial=Renamed)


@pytest.mark.parametrize("variable", [None, "SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"])
def test_overwriting_removes_only_truesteps_files_and_never_on_a_restart(tmp_path, monkeypatch, variable):
    run_ranks(1, fit, tmp_path, steps=4, checkpoint_period=Batch(3))
    own = [tmp_path / "notes.txt", tmp_path / "logs/mine.txt", tmp_path / "checkpoint-best"]
    for path in own:
        path.write_text("mine")
    if variable:
        monkeypatch.setenv(variable, "1")
    run_ranks(1, fit, tmp_path, steps=5, overwrite=True)
    assert [path.read_text() for path in own] == ["mine"] * 3
    own[2].unlink()
    assert checkpoints(tmp_path) == ([3, 4, 5] if variable else [5])
    assert [line["step"] for line in read_steps(tmp_path)] == [1, 2, 3, 4, 5]


def test_going_back_to_an_earlier_checkpoint_sets_the_later_aside(tmp_path):
    run_ranks(1, fit, tmp_path, steps=4, checkpoint_period=Batch(2))
    run_ranks(1, fit, tmp_path, steps=3, latest_checkpoint=tmp_path / "checkpoint-2", overwrite=True)
    assert checkpoints(tmp_path) == [2, 3]
    assert (tmp_path / "set-aside-checkpoint-4/manifest.json").exists()


def start_twice(folder):
    with truestep.init(output_dir=folder), truestep.init(output_dir=folder):
        pass


def test_two_runs_cannot_share_a_folder(tmp_path):
    with pytest.raises(UsageError, match="Another run is using"):
        run_ranks(1, start_twice, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def fit_in_own_folder(root):
    fit(root / os.environ["RANK"])


def test_ranks_that_do_not_share_the_folder_are_refused(tmp_path):
    with pytest.raises(UsageError, match="filesystem that all hosts share"):
        run_ranks(2, fit_in_own_folder, tmp_path)


def test_other_peoples_files_are_not_replaced(tmp_path):
    theirs = tmp_path / "theirs/checkpoint-500"
    theirs.mkdir(parents=True)
    (theirs / "trainer_state.json").write_text("{}")
    with pytest.raises(UsageError, match=r"Hugging Face Trainer checkpoint.*--model_name_or_path"):
        run_ranks(1, fit, tmp_path / "new", latest_checkpoint=theirs)
    with pytest.raises(UsageError, match="Hugging Face Trainer's"):
        run_ranks(1, fit, theirs.parent, overwrite=True)
    (tmp_path / "model.safetensors").write_text("mine")
    with pytest.raises(UsageError, match="which truestep did not write"):
        run_ranks(1, fit, tmp_path)


def test_a_newer_format_is_refused(tmp_path):
    run_ranks(1, fit, tmp_path, steps=1)
    manifest = tmp_path / "checkpoint-1/manifest.json"
    manifest.write_text(json.dumps(read_json(manifest) | {"version": 99}))
    assert {path.suffix for path in manifest.parent.rglob("*.*")} == {".json", ".safetensors"}
    with pytest.raises(UsageError, match="has format 99"):
        run_ranks(1, fit, tmp_path, steps=2)


def test_small_state_survives_json():
    state = {
        "milestones": collections.Counter([3, 3, 7]),
        1: (-math.inf, {2}, b"\x00", None, collections.deque([1], 4)),
        "nested": {"$type": "tuple"},
    }
    tensors = {"tensor": torch.arange(3.0), "array": np.arange(3, dtype=np.int32)}
    back = decode(json.loads(json.dumps(encode([state, tensors], "test"), allow_nan=False)))
    assert back[0] == state
    assert torch.equal(back[1]["tensor"], tensors["tensor"])
    assert (back[1]["array"].dtype, back[1]["array"].tolist()) == (np.int32, [0, 1, 2])
    with pytest.raises(TrialError, match="`state_dict` of Mine holds a function"):
        encode({"hook": fit}, "Mine")
