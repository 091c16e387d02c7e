"""transformers' Trainer, over truestep's loop."""

from truestep.engines.choose import prepare_for_others
from truestep.hf.trainer import Seq2SeqTrainer, Trainer

__all__ = ["Seq2SeqTrainer", "Trainer"]

prepare_for_others()
