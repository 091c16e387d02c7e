"""The trackers in their local modes: wandb offline, and MLflow in a folder."""

import json
import os
import sys
from unittest import mock

import pytest

import truestep
from tests.support.ranks import run_ranks, try_ranks
from tests.support.toy import SignalAt, figures, fit
from truestep.errors import Interrupted, UsageError
from truestep.loop.record.trackers import chosen_trackers

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def local_only(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")  # SQLite takes seconds to make its tables
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())


def tracked_ids(folder):
    return json.loads((folder / "run.json").read_text())["trackers"]


def stop_and_resume(folder, tracker):
    options = {"steps": 4, "report_to": tracker, "reporting_period": truestep.Batch(1)}
    with pytest.raises(Interrupted):
        fit(folder, callbacks=[SignalAt(2)], **options)
    ids = tracked_ids(folder)
    fit(folder, {"gradient_accumulation_steps": 2}, **options)
    return ids


def counting_wandbs_runs(folder):
    import wandb

    with mock.patch.object(wandb, "init", wraps=wandb.init) as init:
        return stop_and_resume(folder, "wandb"), init.call_count


def test_wandb_continues_one_run_on_the_chief(tmp_path):
    folder = tmp_path / "run"
    (ids, chiefs), (_, others) = run_ranks(2, counting_wandbs_runs, folder)
    assert (chiefs, others) == (2, 0)
    assert ids == tracked_ids(folder)
    logs = list(folder.glob("wandb/offline-run-*/*.wandb"))
    assert {log.name for log in logs} == {f"run-{ids['wandb']}.wandb"}
    written = b"".join(log.read_bytes() for log in logs)
    for line in figures(folder):
        assert repr(line.get("loss") or line["eval_loss"]).encode() in written
    assert b"train/global_step" in written and b"global_batch_size" in written


def track_with_secrets(folder):
    sys.argv = typed = ["truestep", "--token", "hf_madeup", "--checkpoint_url=s3://me:madeup@bucket/run", "--seed"]
    fit(folder, steps=1, report_to=["wandb", "mlflow"])
    assert sys.argv is typed


def test_no_tracker_gets_a_credential_of_the_command_line(tmp_path):
    run_ranks(1, track_with_secrets, tmp_path / "run")
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"s3://bucket/run" in written and b"madeup" not in written


class BreaksMlflow(truestep.Callback):
    """Deletes the tracked run, after which MLflow refuses its points."""

    def on_step(self, context, metrics):
        import mlflow

        if context.step == 2:
            mlflow.MlflowClient().delete_run(tracked_ids(context.output_dir)["mlflow"])


def mlflow_story(folder):
    ids = stop_and_resume(folder, "mlflow")
    import mlflow

    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("truestep").experiment_id])
    assert (run.info.run_id, run.info.run_name, run.info.status) == (ids["mlflow"], "run", "FINISHED")
    history = sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, "train/loss"))
    assert history == [(line["step"], line["loss"]) for line in figures(folder) if "loss" in line]
    assert run.data.metrics["eval/loss"] == figures(folder)[-1]["eval_loss"]
    assert run.data.params["recipe.global_batch_size"] == "8"
    assert run.data.tags["resumed.layout.gradient_accumulation_steps"] == "2"

    options = {"steps": 4, "report_to": "mlflow", "reporting_period": truestep.Batch(1)}
    fit(folder, overwrite=True, callbacks=[BreaksMlflow()], **options)
    assert tracked_ids(folder) != ids

    with mlflow.start_run() as own:
        fit(folder, overwrite=True, **options)
        run = client.get_run(own.info.run_id)
        assert run.info.status == "RUNNING" and "train/loss" in run.data.metrics


def test_mlflow_continues_one_run_and_never_ends_the_training(tmp_path):
    (outcome,) = try_ranks(1, mlflow_story, tmp_path / "run")
    assert outcome.error is None, outcome.output
    assert [part.count("Warning: mlflow failed") for part in outcome.output.split("The warnings again:")] == [1, 1]


def test_a_tracker_that_cannot_start_refuses_the_run_on_every_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense:store")
    for outcome in try_ranks(2, fit, tmp_path / "run", report_to="mlflow"):
        assert isinstance(outcome.error, UsageError) and "Check MLFLOW_TRACKING_URI" in str(outcome.error)
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_a_missing_extra_is_refused_with_its_install_command(name, tmp_path, monkeypatch):
    (tmp_path / name).mkdir()  # such as a folder of logs
    monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(UsageError, match=rf"pip install '\.\[{name}\]'"):
        chosen_trackers(["tensorboard", name])
