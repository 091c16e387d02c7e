import collections
import contextlib
import gc
import itertools
import json
import math
import os
import random
import sys
import tempfile
from pathlib import Path

import pytest

# Set before torch is imported, here or in a rank.
if os.environ.get("TRUESTEP_TEST_DEVICE") != "cuda":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # so that looking for a GPU does not spoil a fork
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TRUESTEP_CACHE", str(Path(tempfile.gettempdir(), f"truestep-tests-{os.getuid()}")))
# The ranks' fork server imports `tests`, also after a test has changed directory.
PATHS = [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1]), str(Path(__file__).parent / "support/site")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, PATHS))
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL's trainers would report each use to the Hub
os.environ.setdefault("SYMPY_CACHE_SIZE", "100000")  # tracing with variable lengths asks the same questions often
# A rank that wakes then waits for its turn on a core. Otherwise it interrupts its peer inside one of gloo's locks,
# which doubles the cost of a collective where there are more ranks than cores. Every process of a test inherits this.
if hasattr(os, "SCHED_BATCH") and os.environ.get("TRUESTEP_TEST_DEVICE") != "cuda":
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model("llama")` is the folder of a tiny random model with its tokenizer."""
    from tests.support.models import save_tiny_model

    root = tmp_path_factory.mktemp("models")

    def folder(architecture, *, labels=None, **changes):
        path = root / "-".join(map(str, [architecture, labels, *changes.items()])).translate(
            str.maketrans("", "", " '(),")
        )
        if not path.exists():
            save_tiny_model(path, architecture, labels=labels, **changes)
        return path

    return folder


def pytest_runtest_setup(item):
    if os.environ.get("TRUESTEP_TEST_DEVICE") == "cuda":
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


def pytest_addoption(parser):
    parser.addoption("--sample", type=int, help="Run only so many of each file's chosen tests.")
    parser.addoption("--quick", action="store_true", help="Run only the tests that are marked quick.")
    parser.addoption("--results", help="Append each test's outcome to this file as a JSON line. Skip those in it.")
    parser.addoption("--stage", help="The name that those lines carry.")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports the libraries. Their million objects stay, so the garbage collector need never walk them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def is_slow(item):
    return item.get_closest_marker("slow") is not None


def quick_cases(items):
    """The tests that are marked `quick`. Where the mark gives a number of `cases`, only the first so many of those."""
    seen = collections.Counter()
    for item in items:
        seen[item.function] += 1
        if (mark := item.get_closest_marker("quick")) and seen[item.function] <= mark.kwargs.get("cases", math.inf):
            yield item


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        items[:] = quick_cases(items)
    if path := config.getoption("results"):
        # The files take turns, so that a run that is cut off has tried some of everything.
        files = [list(tests) for _, tests in itertools.groupby(items, lambda item: item.path)]
        files = [sorted(random.Random(0).sample(tests, len(tests)), key=is_slow) for tests in files]
        files = [tests[: config.getoption("sample")] for tests in files]
        done = config.workerinput["done"] if hasattr(config, "workerinput") else tests_done(path)
        items[:] = [item for turn in itertools.zip_longest(*files) for item in turn if item and item.nodeid not in done]
    else:  # a slow test that started last would leave the other workers idle
        items.sort(key=is_slow, reverse=True)


def tests_done(path):
    return [line["test"] for line in map(json.loads, Path(path).read_text().splitlines()) if "test" in line]


def pytest_configure(config):
    if config.getoption("results") and not hasattr(config, "workerinput"):
        config.pluginmanager.register(ResultLines(config.getoption("results"), config.getoption("stage")))


class ResultLines:
    def __init__(self, path, stage):
        self.path, self.stage, self.done = Path(path), stage, tests_done(path)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node):
        node.workerinput["done"] = self.done  # every worker has to collect the same tests

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            crash = getattr(report.longrepr, "reprcrash", None)
            reason = report.longrepr[2] if report.skipped else crash.message if crash else report.longreprtext
            line = {"test": report.nodeid, "outcome": report.outcome, "reason": reason.partition("\n")[0][:300]}
            line["duration"] = round(report.duration, 1)
            if report.failed:  # pytest itself tells only at the end, which a run that is cut off never reaches
                print(f"\n=== {report.nodeid}\n{report.longreprtext[-12000:]}", file=sys.__stdout__, flush=True)
            with self.path.open("a") as file:
                file.write(json.dumps({"stage": self.stage, **line}) + "\n")
