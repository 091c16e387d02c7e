"""transformers' Trainer, over truestep's loop."""

from truestep.hf.trainer import Seq2SeqTrainer, Trainer

__all__ = ["Seq2SeqTrainer", "Trainer"]
