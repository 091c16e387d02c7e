"""The rules of docs/architecture.md that the import check cannot see."""

import ast
import collections
import ctypes
import inspect
import os
import re
from pathlib import Path

import pytest
import torch

import truestep
from tests.support.ranks import run_ranks
from tests.support.toy import fit
from truestep.tasks.registry import task_classes

pytestmark = pytest.mark.quick

PACKAGE = Path(truestep.__file__).parent
SOURCES = {path.relative_to(PACKAGE): path.read_text() for path in PACKAGE.rglob("*.py")}


def test_no_file_outside_tasks_names_a_task():
    # TRL's trainers are named for tasks. A model's own embedding is no task, and nor is a rollout's reward.
    also_words = {"embedding": r'task embedding|"embedding(?=")', "reward": r"tasks?[ .]reward"}
    spellings = (also_words.get(name, rf"\b{name}") for name in task_classes())
    names = re.compile(rf"({'|'.join(spellings)})\b", re.IGNORECASE)
    assert [
        path for path, text in SOURCES.items() if path.parts[0] not in ("tasks", "trl") and names.search(text)
    ] == []


def test_no_folder_is_a_long_list():
    files = collections.Counter(path.parent for path in PACKAGE.rglob("*.*") if path.suffix != ".pyc")
    assert max(files.values()) <= 20


def test_few_private_names_of_others_are_used_outside_internals():
    def is_others(node):
        is_private = isinstance(node, ast.Attribute) and re.fullmatch(r"_\w*[^_]", node.attr)
        return is_private and ast.unparse(node.value) not in ("self", "cls", "super()")

    trees = {path: ast.parse(text) for path, text in SOURCES.items() if path.name != "internals.py"}
    uses = [f"{path}: {node.attr}" for path, tree in trees.items() for node in ast.walk(tree) if is_others(node)]
    assert len(uses) <= 20, uses


def test_no_patch_is_made_with_a_testing_library():
    assert [path for path, text in SOURCES.items() if re.search(r"(from|import) unittest", text)] == []


def test_each_class_has_a_name_of_its_own():
    names = [name for text in SOURCES.values() for name in re.findall(r"^class _?(\w+)", text, re.MULTILINE)]
    names.remove("Trainer")  # truestep.hf's has transformers' name
    assert [name for name, count in collections.Counter(names).items() if count > 1] == []


def test_fit_and_steps_take_the_same_typed_arguments():
    own, other = (inspect.signature(method).parameters for method in (truestep.Trainer.fit, truestep.Trainer.steps))
    assert own == other
    assert [name for name, parameter in own.items() if parameter.annotation is parameter.empty] == ["self"]
    assert (PACKAGE / "py.typed").exists() and {"Engine", "Window", "Update"} <= set(truestep.__all__)


def process_settings():
    import deepspeed
    import torch._functorch.config as autograd_config
    import torch.fx.experimental._config as shape_config

    libc = ctypes.CDLL(None)
    libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
    block = libc.malloc(2**30)
    is_mapped = block > libc.sbrk(0)  # and so given back to the kernel when freed
    libc.free(ctypes.c_void_p(block))
    configs = [config.get_config_copy() for config in (torch._dynamo.config, autograd_config, shape_config)]
    return is_mapped, configs, os.environ.get("TORCHINDUCTOR_CACHE_DIR"), deepspeed.utils.nvtx.enable_nvtx


def settings_around(work, folder):
    before, during = process_settings(), []
    if work == "training":

        class Look(truestep.Callback):
            def on_step(self, context, metrics):
                during.append(process_settings())

        fit(folder, {"compile": "eager", "zero_stage": 2}, steps=1, callbacks=[Look()])
    else:
        engine = truestep.init_inference(model := torch.nn.Linear(2, 2))
        engine.compile("eager")
        model.register_forward_hook(lambda *_: during.append(process_settings()))
        engine(torch.ones(3, 2))
    return [own != theirs for own, theirs in zip(during[0], before, strict=True)], process_settings() == before


@pytest.mark.parametrize("work", ["training", "inference"])
def test_settings_of_the_whole_process_are_put_back(tmp_path, work):
    assert run_ranks(1, settings_around, work, tmp_path) == [([True] * 4, True)]
