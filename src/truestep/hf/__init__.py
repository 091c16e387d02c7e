"""transformers' Trainer, over truestep's loop."""

from truestep.engines.choose import prepare_for_others
from truestep.hf.internals import leave_global_batch_to_deepspeed
from truestep.hf.trainer import Seq2SeqTrainer, Trainer
from truestep.launch.devices import count_gpus

__all__ = ["Seq2SeqTrainer", "Trainer"]

prepare_for_others()
if not count_gpus():
    leave_global_batch_to_deepspeed()
