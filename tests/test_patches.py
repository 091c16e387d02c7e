"""Each patch of another library finds what it replaces, and puts it back. A failure names what has moved."""

import inspect
import os
import pkgutil

import pytest

from tests.support.ranks import run_ranks
from truestep.errors import TruestepError
from truestep.patching import exported, patched

pytestmark = pytest.mark.quick


def hub_settings():
    from truestep.config.job import HubSettings
    from truestep.python.internals import borrowing_process

    return borrowing_process(HubSettings(cache_dir="elsewhere"), is_rank=True)


def implicit_start():
    from truestep.engines.zero.internals import before_implicit_start

    return before_implicit_start(print)


# What makes a patch, and the attributes that it replaces.
PATCHES = {
    "truestep.models.internals:experts_under_autocast": ["transformers.integrations.moe:_grouped_mm"],
    "truestep.models.internals:reading_by_tensor": [
        "transformers.modeling_utils:caching_allocator_warmup",
        "transformers.modeling_utils:safe_open",
    ],
    "truestep.engines.zero.internals:traceable": ["deepspeed.utils.nvtx:enable_nvtx"],
    "truestep.engines.zero.internals:masters_in_bf16": [
        "deepspeed.runtime.base_optimizer:ZeROOptimizer._configure_master_weights"
    ],
    "tests.test_patches:implicit_start": ["deepspeed.comm:init_distributed"],
    "tests.test_patches:hub_settings": [
        "huggingface_hub.constants:HF_HUB_CACHE",
        "datasets.config:HF_DATASETS_CACHE",
        "datasets.config:DOWNLOADED_DATASETS_PATH",
    ],
}
# What is replaced on an object that takes a whole run to make, or is set for a library to read. For each place in the
# library: the words by which it still uses the patch.
USES = {
    "deepspeed.runtime.engine:DeepSpeedEngine": ["self.clip_fp32_gradients()", "self._backward_prologue"],
    "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer": ["self.copy_grads_in_partition("],
    "deepspeed.runtime.zero.partition_parameters": ["Module.__init_subclass__ = ", "cls.__init__ = cls._old_init"],
    "deepspeed.ops": ["__compatible_ops__", "_probe_compatible_ops"],
    "deepspeed.comm.torch:build_shm_op": ["deepspeed.ops.__compatible_ops__"],
    "transformers.core_model_loading": ["HF_DEACTIVATE_ASYNC_LOAD"],
    "peft.tuners.trainable_tokens.layer:TrainableTokensLayer": ["def forward(", "self.trainable_tokens_delta"],
}


def unchanged_and_left_changed(patch, targets):
    """Which of the targets the patch does not replace, and which it does not put back."""
    before = {target: pkgutil.resolve_name(target) for target in targets}
    with pkgutil.resolve_name(patch)():
        unchanged = [target for target in targets if pkgutil.resolve_name(target) is before[target]]
    return unchanged, [target for target in targets if pkgutil.resolve_name(target) is not before[target]]


@pytest.mark.parametrize("patch", PATCHES)
def test_a_patch_is_made_and_undone(patch):
    assert run_ranks(1, unchanged_and_left_changed, patch, PATCHES[patch]) == [([], [])]


def missing_uses():
    sources = {place: inspect.getsource(pkgutil.resolve_name(place)) for place in USES}
    return [f"{place} lacks {words}" for place in USES for words in USES[place] if words not in sources[place]]


def test_the_libraries_still_use_what_is_patched():
    assert run_ranks(1, missing_uses) == [[]]


class Layer:
    def forward(self):
        return "own"


def test_a_method_is_put_back_after_an_error():
    layer = Layer()
    with pytest.raises(KeyError), patched(layer, "forward", lambda: "patched"):
        assert layer.forward() == "patched"
        raise KeyError
    assert vars(layer) == {}


def test_an_attribute_that_is_gone_is_named():
    with pytest.raises(TruestepError, match=r"replaces Layer\.backward, which"), patched(Layer, "backward", None):
        pass


def test_variables_are_put_back(monkeypatch):
    monkeypatch.setenv("TRUESTEP_KEPT", "before")
    with exported({"TRUESTEP_KEPT": "during", "TRUESTEP_NEW": "during"}):
        assert os.environ["TRUESTEP_KEPT"] == os.environ["TRUESTEP_NEW"] == "during"
    assert (os.environ["TRUESTEP_KEPT"], os.environ.get("TRUESTEP_NEW")) == ("before", None)
