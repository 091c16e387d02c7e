"""TRL's trainers, over truestep's tasks and loop. docs/trl.md says what differs."""

from truestep.errors import require_extra

require_extra("trl", ["trl"], "truestep.trl")

from truestep.trl.grpo import GRPOTrainer  # noqa: E402
from truestep.trl.preferences import DPOTrainer, KTOTrainer, RewardTrainer  # noqa: E402
from truestep.trl.sft import SFTTrainer  # noqa: E402

__all__ = ["DPOTrainer", "GRPOTrainer", "KTOTrainer", "RewardTrainer", "SFTTrainer"]
