"""What the ranks' fork server imports and sets up once, so that each of the many ranks does not do it again."""

import contextlib
import functools
import gc
import importlib
import os

from truestep.errors import UsageError

ON_CUDA = os.environ.get("TRUESTEP_TEST_DEVICE") == "cuda"
ARCHITECTURES = "bart bert distilbert gemma2 gemma3 gpt2 idefics3 llama llava mistral mixtral qwen3_vl roberta t5"
STARTING_CUDA = (
    "bitsandbytes",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.superoffload.superoffload_stage3",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "truestep.engines.zero.engine",
    "truestep.engines.zero.startup",
)


def import_libraries():
    for name in (
        "pytest",
        "truestep.cli.train",
        "truestep.jobs.run",
        *(() if ON_CUDA else STARTING_CUDA),
        "torch.profiler._cupti_monitor",
        "pydantic.dataclasses",
        "peft",
        "sklearn.metrics",
        "torch._inductor.compile_fx",
        "torch.distributed.fsdp",
        "torch.utils.tensorboard",
        *(f"transformers.models.{name}.modeling_{name}" for name in ARCHITECTURES.split()),
        "truestep.hf",
        "truestep.cli.main",
        "truestep.trl",
        "truestep.engines.fsdp",
        "truestep.jobs.train",
        "pydantic.validate_call_decorator",
        "peft.utils.transformers_weight_conversion",
        "transformers.training_args_seq2seq",
    ):
        with contextlib.suppress(ModuleNotFoundError, UsageError):  # another version, or a GPU machine, may lack it
            importlib.import_module(name)


def fill_caches():
    """The tables and patterns that a library builds at its first use."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    from truestep.cli.train import build_parser
    from truestep.config.encoding import detect_encoding

    get_checkpoint_conversion_mapping("llama")
    detect_encoding(b"text")
    build_parser()


def compile_once():
    """Dynamo's first call builds its tables of what it can trace. It then forgets the function again."""
    import torch

    layer = torch.nn.Linear(2, 2)
    torch.compile(lambda x: layer(x).softmax(-1), backend="aot_eager", dynamic=True)(torch.ones(3, 2))
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()


gc.disable()
import_libraries()
fill_caches()
if not ON_CUDA:
    compile_once()
gc.freeze()  # or each rank's first collection would copy every page
gc.get_freeze_count = functools.cache(gc.get_freeze_count)  # each run asks, and counting walks a million objects
gc.get_freeze_count()
gc.set_threshold(700)  # Python's own, which site/sitecustomize.py has raised for the imports
gc.enable()
