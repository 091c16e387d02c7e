"""Runs a job's three steps on a CPU, and prints what a rank really holds in each of `truestep plan`'s parts.

It takes `truestep train`'s flags. The peak is the process's resident memory. From the second step on, the live tensors
are counted after each micro-batch. In the third, glibc is asked every 2 ms how much is allocated.
"""

import ctypes
import gc
import json
import os
import sys
import threading
import weakref

import torch

from truestep.checkpoint.engine_state import stored_shards
from truestep.cli.train import build_parser
from truestep.config.resolve import resolve_job
from truestep.engines.state import local
from truestep.jobs.run import build_trial, open_job_context
from truestep.loop.trainer import Trainer


class Mallinfo(ctypes.Structure):
    _fields_ = [(f"field{index}", ctypes.c_size_t) for index in range(10)]


mallinfo = ctypes.CDLL(None).mallinfo2
mallinfo.restype = Mallinfo
seen = weakref.WeakSet()  # of storages. DDP's buckets are Python's only while gradients are views of them


def allocated():
    info = mallinfo()
    return info.field4 + info.field7  # in mappings of their own, and on the heap


def storages(tensors):
    return {local(each).untyped_storage() for each in tensors if isinstance(each, torch.Tensor) and not each.is_meta}


def size(storages):
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


def all_tensors():
    found = [
        each for each in gc.get_objects() if issubclass(type(each), torch.Tensor) and "Fake" not in str(type(each))
    ]
    seen.update(storages([*found, *(each.grad for each in found if each.is_leaf)]))
    return size(seen)


def weights_and_state(engine):
    shards, parameters = list(stored_shards(engine)), list(engine.model.parameters())
    weights = [*parameters, *(each.weights for each in shards), *(getattr(p, "ds_tensor", None) for p in parameters)]
    weights += [each.quant_state.absmax for each in parameters if hasattr(each, "quant_state")]
    return size(storages(weights)), size(storages(value for each in shards for value in (each.state or {}).values()))


def measure(engine, steps):
    micro_step, held, most, done = engine._micro_step, [], [0], threading.Event()

    def counting(*args, **kwargs):
        micro_step(*args, **kwargs)
        held.append(all_tensors())

    def watch():
        while not done.wait(0.002):
            most[0] = max(most[0], allocated())

    next(steps)
    engine._micro_step = counting
    next(steps)
    (weights, state), others = weights_and_state(engine), allocated() - all_tensors()
    (watcher := threading.Thread(target=watch)).start()
    peak = next(steps)["peak_memory_bytes"]
    done.set()
    watcher.join()
    parts = {"weights": weights, "gradients": max(held) - weights - state, "optimizer_state": state}
    parts["activations"] = most[0] - others - sum(parts.values())
    return parts | {"other": peak - sum(parts.values()), "peak": peak}


if __name__ == "__main__":
    job = resolve_job(build_parser().parse(sys.argv[1:])[0], int(os.environ.get("WORLD_SIZE", 1)))
    with open_job_context(job, stream=sys.stderr) as context:
        trial = build_trial(job, context)
        parts = measure(trial.engine, Trainer(trial, context).steps())
        everyones = context.distributed.allgather(parts)
        if context.distributed.is_chief:
            print(json.dumps(max(everyones, key=lambda own: own["peak"] - own["other"])), flush=True)
        context.distributed.barrier()
        os._exit(0)  # without the final checkpoint
