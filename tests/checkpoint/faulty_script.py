"""A run in which rank 1 meets one fault, once: faulty_script.py FOLDER FAULT."""

import os
import sys
import time
from pathlib import Path

import torch

import truestep
from tests.support.ranks import finish_saving
from tests.support.toy import ToyTrial, fit

FOLDER, FAULT = Path(sys.argv[1]), sys.argv[2]


class Faulty(ToyTrial):
    def meet(self, place):
        if place != FAULT or self.context.step != 4 or self.context.distributed.rank != 1:
            return
        if int(os.environ["TORCHELASTIC_RESTART_COUNT"]) == 0:
            if place == "exit":
                os._exit(7)
            if place == "sleep":
                time.sleep(600)
            raise ValueError(f"trouble in {place}")

    def loss(self, model, batch):
        for place in ("training", "exit", "sleep") if model.training else ("evaluation",):
            self.meet(place)
        if (
            FAULT == "memory"
            and self.context.step == 3
            and self.context.distributed.rank == 1
            and len(batch["ids"]) > 2
        ):
            finish_saving()
            torch.empty(2**60, dtype=torch.uint8)
        return super().loss(model, batch)

    def state_dict(self):
        self.meet("saving")
        return {}


(FOLDER.parent / f"{os.getpid()}.pid").touch()
periods = {"checkpoint_period": truestep.Batch(2), "validation_period": truestep.Batch(4), "checkpoint_policy": "none"}
layout = {"ddp_timeout": 4} if FAULT == "sleep" else {}
fit(FOLDER, layout, steps=6, trial=Faulty, recipe={"shuffle": False}, overwrite=True, **periods)
