import os
import pickle
import signal
import subprocess
import sys

import pytest

from truestep.errors import UsageError

pytestmark = pytest.mark.quick

ROWS = [{"text": "the cat, sat", "label": "a"}, {"text": "a dog", "label": "b"}]
RANK = """
import os, signal, sys, time
import numpy as np
from truestep.data.store.cache import cached
from truestep.data.example import Example
from truestep.data.store.token_store import write_store

def build(folder):
    print("built")
    write_store(folder, [Example(np.arange(3), target=1)], lambda _: 1)
    if sys.argv[1] == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.5)
    return {}

print(cached("key", build)[0][0].input_ids.sum())
"""


def test_the_cache_follows_content_tokenizer_and_settings(prepared, make_tokenizer, write):
    tokenizer = make_tokenizer()

    def builds(path, **settings):
        stages = []
        data = prepared(tokenizer, path, progress=lambda *stage: stages.append(stage), **settings)
        assert all(notice.removeprefix("Warning: ").startswith(path) for notice in data.notices)
        assert not stages or stages[-1] == (f"Tokenizing {path}", 2, 2)
        return bool(stages)

    path = write("a.jsonl", ROWS)
    assert builds(path, max_length=2)
    assert not builds(path, max_length=2)  # though truncating changed the tokenizer's state
    assert not builds(write("moved.jsonl", ROWS), max_length=2)
    assert builds(path)
    assert builds(path, task="causal-lm")

    stat = os.stat(path)  # noqa: PTH116
    os.utime(write("a.jsonl", ROWS[::-1]), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert builds(path)
    tokenizer.add_tokens(["a dog"])
    assert builds(path)
    tokenizer.chat_template = "{{ messages }}"
    assert builds(path)


def test_the_fingerprint_is_of_the_examples(prepared, gpt, write):
    def fingerprint(name, content):
        return prepared(gpt, write(name, content)).train.fingerprint

    assert fingerprint("a.jsonl", ROWS) == fingerprint("b.csv", "Label;Text\r\na;the cat, sat\r\nb;a dog\r\n")
    assert fingerprint("a.jsonl", ROWS) != fingerprint("c.jsonl", ROWS[::-1])
    assert fingerprint("a.jsonl", ROWS) != fingerprint("d.jsonl", [ROWS[0] | {"label": "c"}, ROWS[1]])


def test_a_store_pickles_as_its_path(prepared, gpt, write):
    store = prepared(gpt, write("a.jsonl", ROWS * 200)).train
    pickled = pickle.dumps(store)
    assert len(pickled) < 500
    assert gpt.decode(pickle.loads(pickled)[-1].input_ids) == "a dog"


def test_a_damaged_entry_is_built_again(prepared, gpt, write):
    path = write("a.jsonl", ROWS)
    os.truncate(prepared(gpt, path).train.path / "input_ids", 4)
    assert gpt.decode(prepared(gpt, path).train[1].input_ids) == "a dog"


@pytest.mark.parametrize("name", ["input_ids", "targets", "lengths", "store.json", "report.json"])
def test_damage_at_the_same_size_is_found_and_announced(prepared, gpt, write, name):
    path = write("a.jsonl", ROWS)
    file = prepared(gpt, path).train.path / name
    whole = file.read_bytes()
    file.write_bytes(whole.replace(b"2", b"3", 1) if name.endswith("json") else bytes([whole[0] ^ 1]) + whole[1:])
    assert any("were damaged, and have been made again" in notice for notice in prepared(gpt, path).notices)
    assert file.read_bytes() == whole
    assert not any("damaged" in notice for notice in prepared(gpt, path).notices)


def test_one_process_builds_and_a_killed_build_leaves_no_entry(data_cache):
    assert subprocess.run([sys.executable, "-c", RANK, "die"], timeout=60).returncode == -signal.SIGKILL
    assert not (data_cache / "key").exists()
    ranks = [
        subprocess.Popen([sys.executable, "-c", RANK, "live"], stdout=subprocess.PIPE, text=True) for _ in range(3)
    ]
    assert sorted(rank.communicate(timeout=60)[0] for rank in ranks) == ["3\n", "3\n", "built\n3\n"]
    assert not (data_cache / "key.partial").exists()


def test_a_file_that_changes_meanwhile_is_not_cached(prepared, gpt, write, data_cache):
    def grow(stage, done, total):
        if stage.startswith("Reading"):
            write("a.jsonl", [*ROWS, {"text": "new", "label": "c"}])

    with pytest.raises(UsageError, match="changed while it was read"):
        prepared(gpt, write("a.jsonl", ROWS), progress=grow)
    assert [path.suffix for path in data_cache.iterdir()] == [".lock"]


def test_an_unusable_cache_folder_names_the_remedy(prepared, gpt, write, monkeypatch):
    monkeypatch.setenv("TRUESTEP_CACHE", write("file", ""))
    with pytest.raises(UsageError, match="Set TRUESTEP_CACHE"):
        prepared(gpt, write("a.jsonl", ROWS))
