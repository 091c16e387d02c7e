"""The ways to compute a step: torch, FSDP2 and DeepSpeed."""
