"""On the packed path, a script's dropout masks are the same on any layout."""

import functools

import pytest
import torch

from tests.hf import scripts
from tests.support.ranks import run_ranks


def with_dropout(make, folder):
    script = make(folder)
    for module in script.model.modules():
        for name, value in vars(module).items():
            if isinstance(value, float) and ("dropout" in name or isinstance(module, torch.nn.Dropout)):
                setattr(module, name, 0.2)
    return script


def recomputed_by_transformers(folder):
    script = scripts.sequences(folder)
    script.model.gradient_checkpointing_enable()
    return script


MAKERS = [scripts.sequences, recomputed_by_transformers, scripts.words, scripts.choices]
MAKERS += [
    functools.partial(scripts.causal, architecture=name) for name in ("gpt2", "starcoder2")
]  # whose dropout is no module


def all_scripts(folder, output, **arguments):
    makers = (functools.partial(with_dropout, make) for make in MAKERS)
    return [scripts.run("truestep", make, folder, output / str(n), **arguments) for n, make in enumerate(makers)]


@pytest.mark.quick
def test_two_ranks_with_accumulation_end_as_one_process_does(tmp_path):
    expected = run_ranks(1, all_scripts, tmp_path, tmp_path / "one")[0]
    split = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    found = run_ranks(2, all_scripts, tmp_path, tmp_path / "two", **split)[0]
    for n, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        scripts.assert_same(ours, theirs, str(n))
    scripts.assert_same(found[1], found[0])
    without = run_ranks(1, scripts.run, "truestep", scripts.sequences, tmp_path, tmp_path / "without")[0]
    assert without["history"][0]["loss"] != pytest.approx(expected[0]["history"][0]["loss"], rel=1e-3)
