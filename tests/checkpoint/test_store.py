"""`--checkpoint_url`, against moto's S3 server on loopback, behind a gate that can fail or hold a request."""

import concurrent.futures
import contextlib
import itertools
import logging
import os
import shutil
import signal
import threading
import time
import uuid

import boto3
import pytest
from moto.server import create_backend_app
from safetensors.torch import load_file
from werkzeug.serving import make_server

from tests.support.jobs import flags, read_json, read_steps, train, try_train
from tests.support.models import token_rows, write_rows
from tests.support.ranks import run_ranks, try_ranks
from tests.support.reference import OPTIMIZERS, assert_same_weights
from truestep.cli.main import main
from truestep.config.urls import shown, without_credentials

KEY, SECRET = "MADEUPKEYOFTHETESTS", "made/up/secret-of-the-tests"


class Store:
    def __init__(self):
        self.bucket, self.gate = uuid.uuid4().hex, lambda method, path: None
        self.url, self._moto = f"s3://{self.bucket}/run", create_backend_app("s3")
        self.server = make_server("127.0.0.1", 0, self, threaded=True)
        self.endpoint = f"http://127.0.0.1:{self.server.port}"

    def __call__(self, request, respond):
        if message := self.gate(request["REQUEST_METHOD"], request["PATH_INFO"]):
            respond("403 Forbidden", [("Content-Type", "application/xml"), ("Connection", "close")])
            return [f"<Error><Code>AccessDenied</Code><Message>{message}</Message></Error>".encode()]
        return self._moto(request, respond)

    def names(self):
        found = self.client.list_objects_v2(Bucket=self.bucket).get("Contents", [])
        return [each["Key"].removeprefix("run/") for each in found]

    def checkpoints(self):
        return sorted(
            {int(name.split("/")[0].split("-")[1]) for name in self.names() if name.startswith("checkpoint-")}
        )


@pytest.fixture
def store(monkeypatch, tmp_path):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    store = Store()
    for name in [
        name for name in os.environ if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy")
    ]:
        monkeypatch.delenv(name)
    variables = {"ENDPOINT_URL": store.endpoint, "ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET}
    variables |= {"DEFAULT_REGION": "us-east-1", "EC2_METADATA_DISABLED": "true"}
    variables |= dict.fromkeys(["CONFIG_FILE", "SHARED_CREDENTIALS_FILE"], str(tmp_path / "none"))
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    threading.Thread(target=store.server.serve_forever, daemon=True).start()
    store.client = boto3.Session().client("s3", endpoint_url=store.endpoint)
    store.client.create_bucket(Bucket=store.bucket)
    yield store
    store.server.shutdown()


@pytest.fixture(scope="module")
def job(tmp_path_factory, tiny_model):
    rows = write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", token_rows(13))
    job = {"model_name_or_path": tiny_model("llama"), "train_file": rows, "global_batch_size": 4}
    return job | OPTIMIZERS["adamw"] | {"max_steps": 8, "save_steps": 2}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, job):
    train(**job, output_dir=(run := tmp_path_factory.mktemp("unbroken")))
    return run


def assert_same_run(run, unbroken):
    assert_same_weights(load_file(run / "model.safetensors"), load_file(unbroken / "model.safetensors"))
    assert [line["loss"] for line in read_steps(run)] == pytest.approx([line["loss"] for line in read_steps(unbroken)])


def words(**settings):
    return ["train", *flags(**{"compile": "off", "report_to": "none", "mixed_precision": "no"} | settings)]


def leaving_id(folder, argv):
    (folder / "id").write_text(str(os.getpid()))
    return main(argv)


def on_own_host(root, argv):
    """Each rank has a working directory, and so a relative --output_dir, that no other sees."""
    (own := root / f"host-{os.environ['RANK']}").mkdir(exist_ok=True)
    os.chdir(own)
    return main(argv)


def test_a_job_killed_during_an_upload_resumes_on_an_empty_disk_and_another_layout(tmp_path, store, job, unbroken):
    job, whole = job | {"checkpoint_url": store.url, "output_dir": tmp_path / "run", "save_steps": 3}, []

    def kill_in_second_upload(method, path):
        if method == "PUT" and path.endswith("state.json") and whole:
            with contextlib.suppress(ProcessLookupError):
                os.kill(int((tmp_path / "id").read_text()), signal.SIGKILL)
            return "gone"
        if method == "PUT" and path.endswith("manifest.json"):
            whole.append(path)
        return None

    store.gate = kill_in_second_upload
    (killed,) = try_ranks(1, leaving_id, tmp_path, words(**job))
    assert killed.exit_code == -signal.SIGKILL, killed.output
    assert len(store.checkpoints()) == 2 and sum(name.endswith("manifest.json") for name in store.names()) == 1
    shutil.rmtree(tmp_path / "run")
    store.gate = lambda method, path: None
    output = train(2, **job, zero_stage=3)
    assert f"Downloading {store.url}/{whole[0].split('/')[-2]}." in output
    assert_same_run(tmp_path / "run", unbroken)
    assert not [name for name in store.names() if name.endswith(".partial")]


def test_hosts_need_no_shared_disk_and_the_store_follows_the_limit(tmp_path, store, job, unbroken):
    job = job | {"output_dir": "run", "save_total_limit": 2, "validation_file": job["train_file"], "eval_steps": 2}
    job |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    outcomes = try_ranks(2, on_own_host, tmp_path, words(**job))
    assert [each.value for each in outcomes] == [2, 2]
    assert "or give --checkpoint_url" in "".join(each.output for each in outcomes)  # whichever is first shows it
    job["checkpoint_url"] = store.url
    store.client.put_object(Bucket=store.bucket, Key="run/checkpoint-4/notes.txt", Body=b"mine")
    assert run_ranks(2, on_own_host, tmp_path, words(**job, engine="fsdp")) == [0, 0]
    first = tmp_path / "host-0/run"
    assert read_json(first / "run.json")["final_step"] == 2  # the worst, so the other host had to borrow it
    assert sorted(name for name in store.names() if name.endswith(("manifest.json", "notes.txt"))) == [
        "checkpoint-2/manifest.json",
        "checkpoint-4/notes.txt",
        "checkpoint-8/manifest.json",
    ]
    assert [path.name for path in (tmp_path / "host-1/run").iterdir()] == ["logs"]
    assert run_ranks(1, main, ["export", str(first / "checkpoint-8"), "--output_dir", str(tmp_path / "last")]) == [0]
    assert_same_weights(load_file(tmp_path / "last/model.safetensors"), load_file(unbroken / "model.safetensors"))

    (new := tmp_path / "new").mkdir()
    outcomes = try_ranks(2, on_own_host, new, words(**job))
    assert [each.value for each in outcomes] == [0, 0] and "already finished" in outcomes[0].output, outcomes[0].output
    assert (new / "host-0/run/model.safetensors").read_bytes() == (first / "model.safetensors").read_bytes()


def test_a_failing_store_costs_nothing_shows_no_secret_and_catches_up(tmp_path, store, job, unbroken):
    job = job | {"checkpoint_url": store.url, "output_dir": tmp_path}
    store.gate = lambda method, path: "checkpoint-" in path and method == "PUT" and f"{KEY} with {SECRET} may not"
    code, output = try_train(**job)
    assert code == 1 and "could not upload" in output and "*** with *** may not" in output and "is behind" in output
    assert_same_run(tmp_path, unbroken)
    written = output.encode() + b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert KEY.encode() not in written and SECRET.encode() not in written and not store.checkpoints()
    failures = iter(["busy"])
    store.gate = lambda method, path: path.endswith("state.json") and next(failures, None)
    assert "works again" in train(**job)
    assert store.checkpoints() == [2, 4, 6, 8]


def test_a_slow_store_gets_whole_checkpoints_under_a_limit_of_one(tmp_path, store, job):
    def hold_first_upload(method, path):
        deadline = time.monotonic() + 60
        while ".partial" in path and "checkpoint-" in path and time.monotonic() < deadline:
            if read_json(tmp_path / "run.json")["status"] == "finished":
                break
            time.sleep(0.05)

    store.gate = hold_first_upload
    output = train(**job, checkpoint_url=store.url, output_dir=tmp_path, save_total_limit=1)
    assert "slower than the saves" in output and "could not upload" not in output
    assert store.checkpoints() == [8] and [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-8"]


def test_a_folder_serves_as_a_store_and_is_guarded_like_one(tmp_path, job, unbroken):
    job = job | {"checkpoint_url": (kept := tmp_path / "kept")}
    train(**job, output_dir=tmp_path / "first")
    next((kept / "checkpoint-8/engines").rglob("*.safetensors")).write_bytes(b"torn")
    output = train(**job, output_dir=tmp_path / "second")
    assert f"{kept}/checkpoint-8 is damaged" in output and "second/checkpoint-6" in output
    assert_same_run(tmp_path / "second", unbroken)

    other = job | {"learning_rate": 0.1, "max_steps": 1}
    train(**other | {"checkpoint_url": None}, output_dir=tmp_path / "other")
    stored = contents(kept)
    for folder, overwrites, cause in (
        ("other", False, "holds another run"),
        ("other", True, "holds another run"),
        ("empty", False, "choose another --checkpoint_url"),
        ("empty", True, "holds another run"),  # although the folder now has a copy of that run
    ):
        code, output = try_train(**other, output_dir=tmp_path / folder, overwrite_output_dir=overwrites)
        assert code == 2 and cause in output and "overwrite_output_dir" not in output, output
        assert contents(kept) == stored
    assert len(read_steps(tmp_path / "other")) == 1
    output = train(**other, output_dir=tmp_path / "second", overwrite_output_dir=True)
    assert "Removing the earlier checkpoints" in output
    assert [path.name for path in kept.glob("checkpoint-*")] == ["checkpoint-1"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def stopping_after(step, argv):
    from truestep.loop.hooks import Timing

    timed = Timing.after_step

    def after_step(self, metrics):
        timed(self, metrics)
        if metrics["step"] == step:
            os.kill(os.getpid(), signal.SIGTERM)

    Timing.after_step = after_step
    return main(argv)


def test_a_run_that_has_gone_back_does_not_take_up_what_it_left(tmp_path, job, unbroken):
    job, run = job | {"checkpoint_url": tmp_path / "kept"}, tmp_path / "run"
    train(**job, output_dir=run)
    back = job | {"output_dir": run, "resume_from_checkpoint": run / "checkpoint-2"}
    assert run_ranks(1, stopping_after, 5, words(**back)) == [128 + signal.SIGTERM]
    shutil.copytree(tmp_path / "kept", tmp_path / "copy")
    assert f"Resuming from {run}/checkpoint-5" in (output := train(**back)) and "Downloading" not in output
    assert_same_run(run, unbroken)
    assert "copy/checkpoint-5." in train(**job | {"checkpoint_url": tmp_path / "copy"}, output_dir=tmp_path / "empty")
    assert_same_run(tmp_path / "empty", unbroken)


def killed_after_a_download(argv):
    rename = os.rename

    def rename_and_die(source, target):
        rename(source, target)
        if os.path.basename(target).startswith("checkpoint-"):  # noqa: PTH119
            os.kill(os.getpid(), signal.SIGKILL)

    os.rename = rename_and_die
    return main(argv)


def test_a_kill_just_after_a_download_loses_no_metrics(tmp_path, job, unbroken):
    job = job | {"checkpoint_url": tmp_path / "kept", "output_dir": tmp_path / "second"}
    run_ranks(1, stopping_after, 4, words(**job | {"output_dir": tmp_path / "first"}))
    assert try_ranks(1, killed_after_a_download, words(**job))[0].exit_code == -signal.SIGKILL
    train(**job)
    assert_same_run(tmp_path / "second", unbroken)
    assert len(read_steps(tmp_path / "kept")) == 8


def waiting_at_the_start(folder, argv):
    from truestep.loop.hooks import Timing

    timed = Timing.before_step

    def before_step(self):
        (folder / "waits").touch()
        while not (folder / "go").exists():
            time.sleep(0.05)
        timed(self)

    Timing.before_step = before_step
    return main(argv)


def test_a_second_run_is_refused_while_the_first_lives(tmp_path, job):
    job = job | {"checkpoint_url": tmp_path / "kept"}
    with concurrent.futures.ThreadPoolExecutor() as threads:
        first = threads.submit(
            run_ranks, 1, waiting_at_the_start, tmp_path, words(**job, output_dir=tmp_path / "first")
        )
        while not ((tmp_path / "waits").exists() or first.done()):
            time.sleep(0.05)
        try:
            code, output = try_train(**job, output_dir=tmp_path / "second")
        finally:
            (tmp_path / "go").touch()
    assert (first.result(), code) == ([0], 2), output


def test_a_listing_that_fails_is_not_taken_for_an_empty_store(tmp_path, store, job):
    job = job | {"checkpoint_url": store.url, "save_total_limit": 1}
    train(**job, output_dir=tmp_path / "first")
    listings = itertools.count(1)
    store.gate = lambda method, path: (
        method == "GET" and path == f"/{store.bucket}" and next(listings) % 5 == 1 and "no"
    )
    output = train(**job, output_dir=tmp_path / "second")
    store.gate = lambda method, path: None
    assert "Trying again" in output and "already finished" in output and store.checkpoints() == [8]


def test_a_store_that_cannot_be_asked_stops_a_run_from_starting_afresh(tmp_path, store, job):
    code, output = try_train(**job, checkpoint_url="s3://mistyped/run", output_dir=tmp_path / "run")
    assert code == 2 and "Cannot use --checkpoint_url s3://mistyped/run" in output and not (tmp_path / "run").exists()
    assert "mistyped" not in [each["Name"] for each in store.client.list_buckets()["Buckets"]]
    code, output = try_train(**job, checkpoint_url="nowhere://me:hunter2@place/run", output_dir=tmp_path / "run")
    assert code == 2 and "nowhere://place/run" in output and "hunter2" not in output


def test_credentials_in_the_url_are_kept_nowhere(tmp_path, job):
    output = train(**job | {"max_steps": 1}, checkpoint_url="memory://me:hunter2@place/run", output_dir=tmp_path)
    assert read_json(tmp_path / "run.json")["run"]["checkpoint_url"] == "memory://place/run"
    written = output.encode() + b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"hunter2" not in written


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("s3://key:se/cr+et@bucket/run", "s3://bucket/run"),
        ("az://box/run?sv=2024&sig=abcdefgh", "az://box/run"),
        ("abfs://box@account.example/run", "abfs://box@account.example/run"),
        ("what?", "what?"),
    ],
)
def test_a_url_is_shown_without_credentials(url, expected):
    assert shown(url) == expected
    assert not any(word in without_credentials(url, url) for word in ("key", "cr+et", "abcdefgh"))
