"""Two ranks with accumulation end where transformers' Trainer does on one process, in one batch."""

import pytest

from tests.hf.scripts import LAYOUTS, SCRIPTS, assert_same, is_packed, run
from tests.support.ranks import run_ranks

PACKED = set(SCRIPTS) - {"answers", "t5", "images", "whisper"}


def references(folder):
    run("truestep", "masked", folder, folder / "draws")
    return {name: run("transformers", name, folder, folder / name) for name in SCRIPTS}


def all_scripts(folder, output, layout):
    split = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    return {name: run("truestep", name, folder, output / name, **split, **LAYOUTS[layout]) for name in SCRIPTS}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripts")
    return folder, run_ranks(1, references, folder)[0]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "layout", [pytest.param(name, marks=pytest.mark.slow) if sharding else name for name, sharding in LAYOUTS.items()]
)
def test_scripts_end_as_with_transformers_in_one_batch(expected, tmp_path, layout):
    folder, theirs = expected
    ours = run_ranks(2, all_scripts, folder, tmp_path, layout, timeout=600)[0]
    for name in SCRIPTS:
        assert_same(ours[name], theirs[name], name)
    assert {name for name in SCRIPTS if is_packed(tmp_path / name)} == PACKED
