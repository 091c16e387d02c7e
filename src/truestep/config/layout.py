"""The layout: how a step is computed."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import pydantic
from typing_extensions import override

from truestep.config.fields import Count, LocalPath, Natural, Settings, setting
from truestep.errors import UsageError

Offload = Literal["none", "cpu", "nvme"]
ZeroStage = Annotated[int, pydantic.Field(ge=0, le=3)]
CompileMode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
NO_ZERO: dict[str, Any] = {
    "zero_stage": None,
    "deepspeed": None,
    "offload_optimizer_device": "none",
    "offload_param_device": "none",
    "nvme_path": None,
    "shard_size": None,
}
SHORT_ROWS: dict[str, Any] = {"sequence_parallel_size": 1, "mlp_tile_tokens": None, "activation_offloading": False}


@dataclass(frozen=True, kw_only=True)
class Layout(Settings):
    """How a step is computed. A layout changes speed and memory, never the result."""

    num_processes: Count | None = setting(None, "Ranks, over all hosts. Default: the launcher's count, else 1.")
    engine: Literal["auto", "torch", "fsdp", "deepspeed"] = setting(
        "auto", "auto is deepspeed where a ZeRO setting is given, else torch (one process, or DDP)."
    )
    zero_stage: ZeroStage | None = setting(
        None, "DeepSpeed's ZeRO stage, 0 to 3. Default on that engine: 2, or 3 with parameter or NVMe offload."
    )
    deepspeed: str | dict[str, Any] | None = setting(None, "A DeepSpeed JSON config.")
    offload_optimizer_device: Offload = setting("none", "Where ZeRO keeps the optimizer's state.")
    offload_param_device: Offload = setting("none", "Where ZeRO-3 keeps the parameters.")
    nvme_path: LocalPath | None = setting(None, "The folder for NVMe offload.")
    shard_size: Count | None = setting(
        None, "FSDP and ZeRO-3 gather weights within groups of this many ranks, such as a host's. Default: all ranks."
    )
    sequence_parallel_size: Count = setting(
        1, "So many ranks share each micro-batch, and each computes part of its row."
    )
    per_device_train_batch_size: Count | None = setting(None, "At most this many examples in a micro-batch.")
    per_device_eval_batch_size: Count | None = setting(None, "The same in evaluation. Default: as in training.")
    gradient_accumulation_steps: Count | None = setting(None, "Cut a rank's share into at least this many parts.")
    micro_batch_tokens: Count | None = setting(
        None, "At most this many tokens in a micro-batch, or one example. Default: chosen for the device."
    )
    packing: bool = setting(True, "Run a micro-batch as one row without padding, where the model allows.")
    share_prefixes: bool = setting(True, "Compute a start that examples of a step have in common once, where exact.")
    gradient_checkpointing: bool = setting(False, "Recompute each block's activations in the backward pass.")
    activation_offloading: bool = setting(
        False, "With gradient checkpointing, keep the blocks' inputs in the host's memory, or from a CPU on disk."
    )
    mlp_tile_tokens: Count | None = setting(None, "Run each MLP on so many tokens at a time, and recompute it.")
    attn_implementation: str | None = setting(None, "transformers' attention (eager, sdpa...) for padded batches.")
    compile: str = setting("auto", "auto (compile where it pays), off, or a Dynamo backend such as inductor.")
    compile_mode: CompileMode = setting("default", "torch.compile's mode.")
    compile_fullgraph: bool = setting(False, "Make a graph break inside a block an error.")
    compile_dynamic: bool = setting(True, "One graph for all lengths. false compiles one for each shape.")
    mixed_precision: Literal["auto", "no", "bf16", "fp16"] = setting(
        "auto", "The arithmetic. auto is bf16 on a GPU that has it, else fp32."
    )
    master_weights: bool = setting(
        True, "Keep what trains in fp32. false keeps weights and gradients in bf16, and rounds updates stochastically."
    )
    tf32: bool | None = setting(None, "Allow TF32 matmuls on CUDA. Default: torch's setting.")
    dataloader_num_workers: Natural = setting(0, "Processes for each rank that load windows ahead of the step.")
    ddp_timeout: Count = setting(1800, "Seconds without progress after which a rank counts as hung.")

    @override
    def _check(self) -> None:
        offloads = (self.offload_optimizer_device, self.offload_param_device)
        if self.engine in ("torch", "fsdp") and self._has_zero_settings:
            raise UsageError(
                f"--engine {self.engine} cannot use --zero_stage, --deepspeed or offload, which are DeepSpeed's. "
                "Drop those, or use --engine deepspeed."
            )
        if self.zero_stage == 0 and self.offload_optimizer_device != "none":
            raise UsageError("--offload_optimizer_device needs --zero_stage 1, 2 or 3, not 0.")
        if self.zero_stage not in (None, 3) and (self.offload_param_device != "none" or "nvme" in offloads):
            raise UsageError(f"Parameter offload and NVMe offload need --zero_stage 3, not {self.zero_stage}.")
        if not self.master_weights and self.mixed_precision not in ("auto", "bf16"):
            raise UsageError(f"--master_weights false needs --mixed_precision bf16, not {self.mixed_precision}.")
        if not self.master_weights and "nvme" in offloads:
            raise UsageError("--master_weights false cannot offload to NVMe. Offload to the cpu, or drop it.")
        if self.activation_offloading and not self.gradient_checkpointing:
            raise UsageError("--activation_offloading needs --gradient_checkpointing, whose inputs it moves.")
        if self.shard_size and self.zero_stage not in (None, 3):
            raise UsageError(f"--shard_size needs --engine fsdp or --zero_stage 3, not {self.zero_stage}.")
        if self.shard_size == 1 and self.zero_stage == 3:
            raise UsageError("--shard_size 1 keeps whole weights on each rank. Drop it, and use --zero_stage 2.")
        if self.shard_size and (self.engine == "torch" or offloads[1] != "none"):
            raise UsageError("--shard_size needs weights in shards on the device: --engine fsdp, or --zero_stage 3.")
        for name in ("sequence_parallel_size", "shard_size"):
            if self.num_processes and self.num_processes % (size := getattr(self, name) or 1):
                raise UsageError(f"--{name} {size} does not divide --num_processes, which is {self.num_processes}.")

    @property
    def spares_activations(self) -> bool:
        return bool(self.mlp_tile_tokens or self.activation_offloading)

    @property
    def data_parallel_size(self) -> int:
        """The groups of ranks that have examples of their own."""
        return max((self.num_processes or 1) // self.sequence_parallel_size, 1)

    @property
    def shards(self) -> int:
        """The ranks that together hold one copy of sharded weights."""
        return self.shard_size or self.num_processes or 1

    @property
    def implied_batch_size(self) -> int:
        """The global batch where none is stated, as in Hugging Face."""
        per_device = self.per_device_train_batch_size or 8
        return per_device * (self.gradient_accumulation_steps or 1) * self.data_parallel_size

    @property
    def _has_zero_settings(self) -> bool:
        offloads = (self.offload_optimizer_device, self.offload_param_device)
        return self.zero_stage is not None or self.deepspeed is not None or offloads != ("none", "none")
