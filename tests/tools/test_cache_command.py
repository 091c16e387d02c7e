"""`truestep cache`."""

import json
import os
import time
from pathlib import Path

import numpy as np
import pytest

from tests.support.jobs import flags
from tests.support.models import token_rows, write_rows
from tests.support.ranks import run_ranks
from truestep.cli.main import main
from truestep.data.example import Example
from truestep.data.store.cache import cached
from truestep.data.store.token_store import write_store
from truestep.version import VERSION

OURS = ["compile/0.0.9/fxgraph/ab/graph", "compile/kernels/few_rows-0123456789abcdef.so"]
THEIRS = ["notes.txt", "data/train.csv", f"data/{'e' * 32}/rows.csv", f"data/{'f' * 32}", "compile/2.0.0/main.c"]
THEIRS += ["compile/kernels/mine.so", "compile/mine/fxgraph/graph"]


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("TRUESTEP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def cache(capsys):
    def command(*words):
        capsys.readouterr()
        assert main(["cache", *words, "--json"]) == 0
        return json.loads(capsys.readouterr().out)["kinds"]

    return command


def put(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("12345")


def files(root):
    return {str(path.relative_to(root)) for path in root.rglob("*") if path.is_file() and path.stat().st_size}


def tokenized(letter, during=lambda: None):
    def build(folder):
        during()
        write_store(folder, [Example(np.arange(5))], lambda _: 1)
        return {}

    return cached(letter * 32, build)[0]


@pytest.mark.quick
def test_only_truesteps_own_is_counted_and_cleared(root, cache, capsys):
    assert cache("clear")["data"]["entries"] == 0 and not root.exists()
    tokenized("a")
    size = sum((root / name).stat().st_size for name in files(root))
    put(root, [*OURS, *THEIRS])
    assert {kind: totals["bytes"] for kind, totals in cache().items()} == {"data": size, "compile": 5, "kernels": 5}
    assert main(["cache"]) == 0 and "5 bytes" in capsys.readouterr().out
    assert main(["cache", "clean"]) == 2
    assert list(cache("clear", "--kind", "kernels")) == ["kernels"] and OURS[0] in files(root)
    assert cache("clear")["data"]["removed_bytes"] == size
    assert files(root) == set(THEIRS) and not list(root.glob("data/*.lock"))


def test_age_counts_from_the_last_use(root, cache):
    tokenized("a"), tokenized("b")
    for path in root.rglob("*"):
        os.utime(path, (time.time() - 10 * 86400,) * 2)
    tokenized("b")
    assert [cache("clear", "--older_than_days", days)["data"]["removed"] for days in ("11", "9")] == [0, 1]
    assert [path.name for path in root.glob("data/*/")] == ["b" * 32]


def test_an_entry_that_is_being_built_or_read_is_kept(root, cache):
    seen = []
    store = tokenized("a", lambda: seen.append(cache("clear")["data"]))
    seen += [cache()["data"], cache("clear")["data"]]
    assert [(totals["in_use"], totals.get("removed", 0)) for totals in seen] == [(1, 0)] * 3
    del store
    assert cache("clear")["data"]["removed"] == 1


def train_while_clearing(argv):
    from truestep.compile.internals import persistent_cache
    from truestep.loop.hooks import Timing

    root, before_step, kept = Path(os.environ["TRUESTEP_CACHE"]), Timing.before_step, []

    def clearing(self):
        before = files(root)
        kept.append(main(["cache", "clear"]) == 0 and files(root) == before and list(root.glob("data/*/")) != [])
        before_step(self)

    with persistent_cache():  # as a compiled run does
        Timing.before_step = clearing
        return main(argv), kept


def test_a_run_in_progress_keeps_all_that_it_uses(root, cache, tmp_path, tiny_model, monkeypatch):
    monkeypatch.setenv("CXX", "false")  # no kernel is built in this empty cache
    put(root, [f"compile/{VERSION}/fxgraph/graph", OURS[1]])
    rows = write_rows(tmp_path / "rows.jsonl", token_rows(8))
    job = {"model_name_or_path": tiny_model("llama"), "train_file": rows, "output_dir": tmp_path / "run"}
    argv = ["train", *flags(**job, validation_split_percentage=25, max_steps=2, compile="off", report_to="none")]
    assert run_ranks(1, train_while_clearing, argv) == [(0, [True, True])]
    assert [totals["removed"] for totals in cache("clear").values()] == [1, 1, 1] and files(root) == set()
