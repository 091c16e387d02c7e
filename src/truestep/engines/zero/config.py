"""A resolved layout as the config that DeepSpeed reads."""

import copy
from typing import Any

import torch

from truestep.config.layout import Layout
from truestep.engines.device_traits import traits_of
from truestep.errors import UsageError

# DeepSpeed's defaults hide a GPU's latency behind large buffers. On a CPU each buffer costs a pass over memory, and
# gloo's reduce-scatter is an all-reduce of one more copy.
STAGE_3_ON_CPU = {
    "reduce_scatter": False,
    "stage3_allgather_sequential": True,
    "reduce_bucket_size": 2**22,
    "sub_group_size": 2**22,
}
# DeepSpeed's defaults, in elements: what it gathers ahead at a time, and what it lets be gathered in all.
PREFETCHED, LIVE = 5 * 10**7, 10**9


def deepspeed_config(
    layout: Layout, *, max_grad_norm: float = 0.0, hidden_size: int = 1024, block_size: int = 0
) -> dict[str, Any]:
    """`block_size` counts the elements of the model's largest block."""
    assert not isinstance(layout.deepspeed, str), "resolution has read the file"
    config = copy.deepcopy(layout.deepspeed or {})
    zero = config.setdefault("zero_optimization", {})
    zero["stage"] = layout.zero_stage
    if layout.shards < (layout.num_processes or 1):
        zero["zero_hpz_partition_size"] = layout.shards
    offloads = {"optimizer": layout.offload_optimizer_device, "param": layout.offload_param_device}
    is_plain_stage_3 = layout.zero_stage == 3 and not layout.deepspeed and set(offloads.values()) == {"none"}
    overlaps = traits_of("cuda" if torch.cuda.is_available() else "cpu").overlaps_gathers
    if is_plain_stage_3 and not overlaps:
        zero.update(STAGE_3_ON_CPU)
    if layout.zero_stage == 3 and overlaps:
        # A block starts only when all of its weights are there, so the whole next one must fit beside this one.
        if zero.get("stage3_prefetch_bucket_size", "auto") == "auto":
            zero["stage3_prefetch_bucket_size"] = max(PREFETCHED, block_size)
        zero.setdefault("stage3_max_live_parameters", max(LIVE, 2 * block_size))
    # Hugging Face's rules for "auto".
    sizes = {
        "reduce_bucket_size": hidden_size**2,
        "stage3_prefetch_bucket_size": int(0.9 * hidden_size**2),
        "stage3_param_persistence_threshold": 10 * hidden_size,
    }
    zero.update({key: size for key, size in sizes.items() if zero.get(key) == "auto"})
    # DeepSpeed allocates a whole bucket for each backward pass, and its default is 2 GB.
    zero.setdefault("reduce_bucket_size", max(hidden_size**2, 2**24))
    for part, device in offloads.items():
        options = zero.pop(f"offload_{part}", {})
        if device == "nvme":
            if layout.nvme_path is None:
                raise UsageError("NVMe offload needs a folder. Give --nvme_path.")
            options["nvme_path"] = layout.nvme_path
        if device != "none":
            zero[f"offload_{part}"] = options | {"device": device}
    for precision in ("bf16", "fp16"):
        config.setdefault(precision, {})["enabled"] = layout.mixed_precision == precision
    config["bf16"]["check_grad_overflow"] = True
    config["fp16"]["auto_cast"] = False  # the runner autocasts, which leaves a batch's targets in fp32
    return config | {
        # truestep marks each step's end itself, so DeepSpeed's batch arithmetic only has to be consistent.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": max_grad_norm if layout.zero_stage else 0.0,  # stage 0 is clipped by the engine
        "data_types": {} if sums_on_host(layout) or not layout.master_weights else {"grad_accum_dtype": "fp32"},
        "timers": {"throughput": {"enabled": False}},  # it would wait for the device before each micro-batch
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # torch's fused optimizers run on the CPU, and need no build
    }


def sums_on_host(layout: Layout) -> bool:
    """Asked for fp32 sums, ZeRO-2 would keep them on the GPU in spite of offload. The engine makes them itself."""
    return layout.zero_stage == 2 and layout.offload_optimizer_device != "none" and layout.mixed_precision != "no"
