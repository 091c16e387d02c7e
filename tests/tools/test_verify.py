"""`truestep verify` agrees on sound runs, and catches a real fault planted for each of its rows."""

import functools
import json
import subprocess
import sys

import pytest
import torch
import transformers

from tests.support import toy
from tests.support.jobs import flags
from tests.support.models import save_model_with_code, text_rows, token_rows, write_rows
from tests.support.ranks import ON_CUDA, run_ranks
from tests.support.trees import tree_rows
from truestep.cli.verify import build_parser
from truestep.config.resolve import resolve_job
from truestep.errors import UsageError
from truestep.tools import worker
from truestep.tools.verify.compare import verify
from truestep.tools.verify.plan import make_plan

pytestmark = pytest.mark.gpu
LEAN = {"mixed_precision": "bf16", "master_weights": False, "optim": "adamw_8bit"}


def replace(owner, name, wrapper):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def leaky_packing():
    """Only in training, so that the start-up check does not see it."""
    from truestep.models.forward import attention

    def leak(*args, **rules):
        if torch.is_grad_enabled():
            rules["cu_seq_lens_q"] = rules["cu_seq_lens_q"][[0, -1]]
            if "attention_rows" in rules:
                rules["attention_rows"] = rules["attention_rows"].new_zeros(1, args[1].shape[2])
        return attention.packed_attention(*args, **rules)

    transformers.AttentionInterface.register(attention.PACKED, leak)


def summed_over_ranks():
    from truestep.engines.zero.engine import ZeroEngine

    replace(ZeroEngine, "_micro_step", lambda step, self, f, last: step(self, lambda model: 2 * f(model), last=last))


def stale_optimizer():
    from truestep.engines.zero.engine import ZeroEngine

    def twice(apply, self):
        self.optimizer.param_groups[0]["betas"] = (0.0, 0.999)
        return apply(self)

    replace(ZeroEngine, "_apply_gradients", twice)


def miscompiled_evaluation():
    from truestep.compile.compiler import Compiler

    def call(run, self, function, owner, *args, **kwargs):
        wrong = self.active and not torch.is_grad_enabled()
        return function(owner, *args, **kwargs) + (0.1 if wrong else 0)

    replace(Compiler, "call", call)


def lost_moments(only_on=None):
    from truestep.checkpoint.reader import StoredEngine

    def read(original, self, piece):
        is_hit = piece.kind == "exp_avg" and only_on in (None, torch.distributed.get_world_size())
        return None if is_hit else original(self, piece)

    replace(StoredEngine, "read_into", read)


def lossy_export():
    from truestep.checkpoint import export

    def save(original, tensors, *args):
        return original({name: value * (0 if "norm" in name else 1) for name, value in tensors.items()}, *args)

    replace(export, "save_file", save)


def no_memory():
    import psutil

    replace(psutil, "virtual_memory", lambda original: original()._replace(available=1000))
    torch.cuda.mem_get_info = lambda: (1000, 1000)


def call_with(fault, *arguments):
    if fault:
        fault()
    return worker.call(*arguments)


def verified(tmp_path, fault=None, trial=None, **settings):
    defaults = {"compile": "off", "global_batch_size": 6, "mixed_precision": "no"}
    job = resolve_job(build_parser().parse(flags(**defaults | settings))[0], None)

    def start(ranks, *arguments):
        return run_ranks(ranks, call_with, fault, *arguments)[0]

    rows, cause = verify(make_plan(job, trial, tmp_path), start, print)
    assert None not in [row.difference for row in rows]
    return [row.check for row in rows if not row.agrees], cause


@pytest.fixture
def job(tmp_path, tiny_model):
    rows = write_rows(tmp_path / "rows.jsonl", token_rows(20))
    return {"model_name_or_path": tiny_model("llama", dropout=0.1), "train_file": rows, "learning_rate": 1e-3}


@pytest.mark.quick
def test_a_model_with_code_of_its_own_agrees(tmp_path, job, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    job["model_name_or_path"] = save_model_with_code(tmp_path / "base")
    assert verified(tmp_path, **job, trust_remote_code=True) == ([], None)


@pytest.mark.parametrize("changes", [{"lora_r": 2}, {"mixed_precision": "bf16", "zero_stage": 2}, LEAN], ids=str)
def test_a_sound_job_agrees(tmp_path, job, changes):
    assert verified(tmp_path, **job, **changes) == ([], None)


TWO_RANKS = {"num_processes": 2, "zero_stage": 1}


@pytest.mark.parametrize(
    ("fault", "layout", "row", "cause"),
    [
        (leaky_packing, {}, "loss", "packing"),
        (summed_over_ranks, {"zero_stage": 1, "packing": False}, "gradient norm", "engine"),
        (stale_optimizer, {"zero_stage": 1, "packing": False}, "worst parameter update", "engine"),
        (miscompiled_evaluation, {"compile": "eager"}, "evaluation", "compile"),
        (lost_moments, {}, "save and resume", "save and resume"),
        (functools.partial(lost_moments, 1), TWO_RANKS, "resume on another layout", "resume on another layout"),
        (lossy_export, {}, "export and reload", "export and reload"),
    ],
)
def test_a_planted_fault_is_caught_and_named(tmp_path, job, fault, layout, row, cause):
    differing, named = verified(tmp_path, fault, **job, **layout)
    assert row in differing
    assert named == cause


def forgetful_prefixes():
    from truestep.tasks import prefixes

    def run_prefix(original, path, batch, *, opens):
        for prefix in batch["prefixes"].values():
            prefix.gradients.clear()
        return original(path, batch, opens=opens)

    replace(prefixes, "run_prefix", run_prefix)


@pytest.mark.parametrize(("fault", "cause"), [(None, None), (forgetful_prefixes, "shared prefixes")])
def test_shared_prefixes_are_covered(tmp_path, job, tiny_model, fault, cause):
    job |= {"model_name_or_path": tiny_model("llama"), "train_file": write_rows(tmp_path / "tree.jsonl", tree_rows(20))}
    assert verified(tmp_path, fault, **job, micro_batch_tokens=50)[1] == cause


class Averaging(toy.ToyTrial):
    def loss(self, model, batch):
        return super().loss(model, batch) / len(batch["ids"])


class Rooting(toy.ToyTrial):
    def loss(self, model, batch):
        return super().loss(model, batch).sqrt()


def test_a_mean_is_refused_as_in_training(tmp_path):
    with pytest.raises(UsageError, match="returns a mean"):
        verified(tmp_path, trial=f"{__name__}:Averaging", **TWO_RANKS)


@pytest.mark.parametrize(
    ("trial", "cause"), [("tests.support.toy:ToyTrial", "None"), (f"{__name__}:Rooting", "not a sum")]
)
def test_a_users_trial(tmp_path, trial, cause):
    assert cause in str(verified(tmp_path, trial=trial, **TWO_RANKS)[1])


def test_a_reference_that_does_not_fit_says_so(tmp_path, job):
    with pytest.raises(UsageError, match="reference does not fit in memory"):
        verified(tmp_path, no_memory, **job)


def test_the_command_prints_its_verdict(tmp_path, tiny_model):
    rows = write_rows(tmp_path / "rows.jsonl", text_rows(20))
    job = flags(model_name_or_path=tiny_model("bert", head=False, dropout=0.1), train_file=rows, text_columns="first")
    command = [sys.executable, "-m", "truestep", "verify", *job, "--json"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert [check["agrees"] for check in json.loads(result.stdout)["checks"]] == [True] * 7
    assert ("Dropout is switched off" in result.stderr) == ON_CUDA  # whose attention has masks of its own
    assert [path.name for path in tmp_path.iterdir()] == ["rows.jsonl"]
