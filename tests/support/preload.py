"""What the ranks' fork server imports."""

import gc
import importlib
import os

ON_CUDA = os.environ.get("TRUESTEP_TEST_DEVICE") == "cuda"
for name in (
    "pytest",
    *(() if ON_CUDA else ("deepspeed", "deepspeed.runtime.zero.muon.muon_optimizer")),  # it starts CUDA
    "peft",
    "sklearn.metrics",
    "torch._inductor.compile_fx",
    "torch.distributed.fsdp",
    "torch.utils.tensorboard",
    "transformers.models.bert.modeling_bert",
    "transformers.models.llama.modeling_llama",
    "truestep.cli.train",
    "truestep.hf",
    "truestep.tasks.job",
):
    importlib.import_module(name)
gc.freeze()  # or each rank's first collection would copy every page
