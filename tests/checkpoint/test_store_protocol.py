"""The store's protocol, on a folder whose requests fail each in turn: once, or for good, as when the run is killed."""

import contextlib
import itertools
import json
import shutil
import threading
import time

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

import truestep
from tests.support import toy
from tests.support.jobs import read_steps
from tests.support.ranks import run_ranks
from truestep.checkpoint import format, lease
from truestep.checkpoint.discovery import candidates, first_valid
from truestep.checkpoint.reader import Checkpoint
from truestep.checkpoint.remote import Remote
from truestep.errors import CheckpointError, UsageError
from truestep.loop.record import uploads
from truestep.loop.record.own_files import read_record


class Killed(BaseException):
    pass


class Flaky(LocalFileSystem):
    protocol, gate = "flaky", staticmethod(lambda: None)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("flaky://") if isinstance(path, str) else path)


def gated(name):
    return lambda self, *args, **kwargs: Flaky.gate() or getattr(LocalFileSystem, name)(self, *args, **kwargs)


for request in ("ls", "cat_file", "pipe_file", "put_file", "get_file", "rm_file"):
    setattr(Flaky, request, gated(request))
fsspec.register_implementation("flaky", Flaky)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(uploads, "_LONGEST_PAUSE", 0.001)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.0)
    monkeypatch.setattr(Flaky, "gate", staticmethod(lambda: None))


def fit_in_two_parts(folder):
    for steps in (2, 4):
        toy.fit(folder / "4", steps=steps)
    shutil.copytree(folder / "4", folder / "2", ignore=shutil.ignore_patterns("checkpoint-4"))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The folders `2` and `4` hold one run, up to those steps."""
    run_ranks(1, fit_in_two_parts, folder := tmp_path_factory.mktemp("runs"))
    return folder


def opened(folder, store):
    folder.mkdir(exist_ok=True)
    return contextlib.closing(uploads.Uploads(f"flaky://{store}", folder, lambda _: None, patience=10))


def caught_up(own):
    return own.finish(lambda waits: waits) is None


def start(folder, store, *, limit=None, back_to=None):
    """What a run asks of the store if it takes no step. Returns whether the store has caught up."""
    with opened(folder, store) as own:
        own.fetch(overwrite=False)
        step = back_to or max(format.own_checkpoints(folder), default=0)
        own.take_over(read_record(folder) | {"resumed_from": back_to}, step, overwrites=False)
        if back_to:
            shutil.rmtree(folder / "checkpoint-4")
        own.begin(limit)
        return caught_up(own)


def each_request(tmp_path, prepared, *, for_good, error=OSError):
    """Yields a copy of `prepared` for each request, until a turn goes by without reaching its failure."""
    for failing in itertools.count():
        count, place = itertools.count(), shutil.copytree(prepared, tmp_path / str(failing))

        def gate(count=count, failing=failing):
            if (number := next(count)) == failing or (for_good and number > failing):
                raise (error if threading.current_thread() is threading.main_thread() else OSError)("the store is away")

        Flaky.gate = staticmethod(gate)
        yield place
        if next(count) <= failing:
            assert failing > 5
            return


def step_on_an_empty_disk(place):
    """Where a run would resume. Its checkpoint has to be valid, and its metrics have to reach it."""
    Flaky.gate = staticmethod(lambda: None)
    with opened(folder := place / "empty", place / "store") as own:
        own.fetch(overwrite=False)
    step = max(format.own_checkpoints(folder))
    Checkpoint(folder / f"checkpoint-{step}").check()
    assert [line["step"] for line in read_steps(folder)][:step] == list(range(1, step + 1))
    return step


@pytest.fixture
def no_waits(monkeypatch):
    sleep = time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: sleep(0.001))


def prepared(tmp_path, runs, stored, own):
    start(shutil.copytree(runs / stored, tmp_path / "first"), tmp_path / "prepared/store")
    if own:
        shutil.copytree(runs / own, tmp_path / "prepared/run")
    return tmp_path / "prepared"


@pytest.mark.parametrize("for_good", [False, True])
def test_an_upload_and_its_pruning_never_leave_the_store_without_a_checkpoint(tmp_path, runs, no_waits, for_good):
    shutil.rmtree((first := prepared(tmp_path, runs, "2", "4")) / "run/checkpoint-2")
    for place in each_request(tmp_path, first, for_good=for_good):
        is_complete = start(place / "run", place / "store", limit=1)
        assert is_complete or for_good
        assert step_on_an_empty_disk(place) in ((4,) if is_complete else (2, 4))
        assert start(place / "run", place / "store", limit=1)
        assert sorted(path.name for path in place.glob("store/checkpoint-*") if any(path.iterdir())) == ["checkpoint-4"]


@pytest.mark.parametrize(("for_good", "error"), [(False, OSError), (True, OSError), (False, Killed)])
def test_a_download_gives_the_newest_checkpoint_with_its_metrics_or_nothing(tmp_path, runs, no_waits, for_good, error):
    for place in each_request(tmp_path, prepared(tmp_path, runs, "4", None), for_good=for_good, error=error):
        with contextlib.suppress(Killed, UsageError), opened(place / "empty", place / "store") as own:
            own.fetch(overwrite=False)
            assert list(format.own_checkpoints(place / "empty")) == [4]
        assert not format.own_checkpoints(place / "empty") or len(read_steps(place / "empty")) == 4
        assert step_on_an_empty_disk(place) == 4


def test_going_back_reaches_the_store_or_is_refused(tmp_path, runs, no_waits):
    for place in each_request(tmp_path, prepared(tmp_path, runs, "4", "4"), for_good=True):
        try:
            start(place / "run", place / "store", back_to=2)
        except UsageError:
            assert (place / "run/checkpoint-4").exists() and step_on_an_empty_disk(place) in (2, 4)
        else:
            assert step_on_an_empty_disk(place) == 2
        Checkpoint(place / "store/checkpoint-4").check()


def test_a_store_that_turns_out_to_be_further_is_left_alone(tmp_path, runs, no_waits):
    place = prepared(tmp_path, runs, "4", "2")
    (place / "run/metrics.jsonl").write_text("")
    with opened(place / "run", place / "store") as own:
        Flaky.gate = staticmethod(tmp_path.read_bytes)  # which fails
        own.fetch(overwrite=False)
        own.take_over(read_record(place / "run"), 2, overwrites=False)
        Flaky.gate = staticmethod(lambda: None)
        own.begin(1)
        assert "has reached step 4" in own.finish(lambda waits: waits)
    assert step_on_an_empty_disk(place) == 4


def test_a_second_live_run_is_refused_and_a_dead_one_is_replaced(tmp_path, runs, monkeypatch):
    place = prepared(tmp_path, runs, "2", "4")
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.02)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 60.0)
    with opened(place / "run", place / "store") as first:
        first.fetch(overwrite=False)
        for overwrite in (False, True):
            with (
                pytest.raises(UsageError, match="Another run is using"),
                opened(place / "b", place / "store") as second,
            ):
                second.fetch(overwrite=overwrite)
        held = (place / "store/.lease").read_bytes()
    assert not (place / "store/.lease").exists() and not any((place / "b").iterdir())
    (place / "store/.lease").write_bytes(held)  # as a kill leaves it
    with opened(place / "run", place / "store") as again:
        again.fetch(overwrite=False)  # the same folder does not wait for it
    (place / "store/.lease").write_bytes(held)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.1)
    assert step_on_an_empty_disk(place) == 2


def test_a_run_that_has_lost_its_lease_changes_nothing(tmp_path, runs):
    place = prepared(tmp_path, runs, "2", "4")
    (place / "run/run.json").write_text(json.dumps(read_record(place / "run") | {"status": "changed"}))
    with opened(place / "run", place / "store") as first, opened(place / "b", place / "store") as second:
        first.fetch(overwrite=False)
        first.take_over(read_record(place / "run"), 4, overwrites=False)
        second.fetch(overwrite=False)  # which does not wait long enough to see a renewal
        first.begin(1)
        assert "Another run is using" in first.finish(lambda waits: waits)
    assert Remote(str(place / "store")).listing() == ([2], [])
    assert read_record(place / "store")["status"] == "finished"


def resume(folder, store, **options):
    """The steps that the run takes up to the sixth."""
    settings = {"recipe": truestep.Recipe(global_batch_size=8), "layout": truestep.Layout(compile="off")}
    with truestep.init(output_dir=folder, checkpoint_url=str(store), report_to="none", **settings) as context:
        steps = truestep.Trainer(toy.ToyTrial(context), context).steps(truestep.Batch(6), **options)
        return [context.step for _ in steps]


@pytest.mark.parametrize(
    ("damaged", "asked", "steps"),
    [("4/engines/*/*", None, [5, 6]), ("4/manifest.json", None, [5, 6]), ("2/state.json", 2, [3, 4, 5, 6])],
)
def test_a_damaged_checkpoint_is_replaced_by_the_stores_copy(tmp_path, runs, damaged, asked, steps):
    place = prepared(tmp_path, runs, "4", "4")
    file = next(place.glob(f"run/checkpoint-{damaged}"))
    good, options = file.read_bytes(), {"latest_checkpoint": asked and place / f"run/checkpoint-{asked}"}
    file.unlink() if file.name == format.MANIFEST else file.write_bytes(good[:-1])
    assert run_ranks(1, resume, place / "run", place / "store", **options) == [steps]
    assert file.read_bytes() == good and (place / f"run/set-aside-checkpoint-{damaged[0]}").exists()
    assert [line["step"] for line in read_steps(place / "run")] == [1, 2, 3, 4, 5, 6]


FINISHED = json.dumps({"versions": {"truestep": "1"}, "status": "finished", "recipe": {"seed": 1}})


@pytest.mark.parametrize(("name", "text"), [("run.json", "[1]"), ("metrics.jsonl", "mine"), ("run.json", FINISHED)])
def test_the_files_of_others_in_a_store_without_checkpoints_are_not_replaced(tmp_path, runs, name, text):
    (store := tmp_path / "store").mkdir()
    (store / name).write_text(text)
    with pytest.raises(UsageError, match="Choose another --checkpoint_url"):
        start(shutil.copytree(runs / "2", tmp_path / "run"), store)
    assert {path.name: path.read_text() for path in store.iterdir()} == {name: text}


def test_a_first_upload_that_is_cut_off_anywhere_can_be_repeated(tmp_path, runs, no_waits):
    shutil.copytree(runs / "2", tmp_path / "prepared/run")
    for place in each_request(tmp_path, tmp_path / "prepared", for_good=True):
        start(place / "run", place / "store")
        Flaky.gate = staticmethod(lambda: None)
        assert start(place / "run", place / "store")


def test_a_damaged_best_checkpoint_in_the_store_does_not_keep_the_newest_from_resuming(tmp_path, runs, monkeypatch):
    place = prepared(tmp_path, runs, "4", None)
    (place / "store/checkpoint-2/state.json").write_text("{}")
    monkeypatch.setattr(uploads, "_best_of", lambda _: 2)
    assert step_on_an_empty_disk(place) == 4


@pytest.mark.parametrize("name", ["manifest.json", "state.json"])
def test_a_checkpoint_that_cannot_be_read_is_not_taken_for_damaged(tmp_path, runs, name):
    run = shutil.copytree(runs / "4", tmp_path / "run")
    (file := run / "checkpoint-4" / name).unlink()
    file.symlink_to(name)  # A loop of links fails for root too, whom no permission stops.
    with pytest.raises(CheckpointError, match="Could not read"):
        first_valid(candidates(run), print)
