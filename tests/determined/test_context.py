"""`init`, the context's answers, and the helpers."""

import json
import os
import socket
import subprocess
import sys

import deepspeed
import numpy as np
import pytest
import torch
import torch.distributed as dist

import truestep
from tests.determined.trials import Regression, assert_refused, fit, reference, weights
from tests.support.ranks import run_ranks
from tests.support.reference import assert_same_weights
from truestep.determined.loader import all_passes


class Asking(Regression):
    def train_batch(self, dataloader_iter, epoch_idx, batch_idx):
        context = self.context
        assert (context.current_train_epoch(), context.current_train_batch()) == (epoch_idx, batch_idx)
        assert (context.is_epoch_start(), context.is_epoch_end()) == (batch_idx in (0, 5), batch_idx == 4)
        context.get_tensorboard_writer().add_scalar("own", 1, batch_idx)
        return super().train_batch(dataloader_iter, epoch_idx, batch_idx)


def ask(folder):
    hparams, exp_conf = {"rate": 0.5, "global_batch_size": 8}, {"data": {"path": "here"}}
    with truestep.init(
        output_dir=folder, hparams=hparams, exp_conf=exp_conf, recipe=truestep.Recipe(seed=7)
    ) as context:
        assert isinstance(context, truestep.DeepSpeedTrialContext)
        assert isinstance(context, truestep.Context)
        ranks = context.distributed
        assert (ranks.size, ranks.local_rank) == (ranks.get_size(), ranks.get_local_rank()) == (2, ranks.get_rank())
        assert ranks.allgather(ranks.rank) == [0, 1]
        assert ranks.gather(ranks.rank) == [[0, 1], None][ranks.rank]
        assert ranks.broadcast(f"from {ranks.rank}") == "from 0"
        assert (context.get_hparams(), context.get_hparam("rate"), context.get_trial_seed()) == (hparams, 0.5, 7)
        assert (context.get_experiment_config(), context.get_data_config()) == (exp_conf, {"path": "here"})
        assert (context.get_global_batch_size(), context.get_per_slot_batch_size()) == (8, 4)
        with pytest.raises(truestep.TrialError, match="`get_hparam` found no 'depth'"):
            context.get_hparam("depth")
        moved = context.to_device({"pair": (np.arange(2), "text")})["pair"]
        assert (moved[0].device, moved[0].tolist(), moved[1]) == (context.device, [0, 1], "text")
        trial = Asking(context, micro=1)
        assert (context.get_train_micro_batch_size_per_gpu(), context.get_num_micro_batches_per_slot()) == (1, 4)
        assert (context.get_global_batch_size(), context.get_per_slot_batch_size()) == (8, 4)
        assert (context.use_pipeline_parallel, context.get_stop_requested()) == (False, False)
        assert truestep.make_data_parallel_mpu(ranks) == truestep.ModelParallelUnit(ranks.rank, 2, True, True)
        context.set_profiler(schedule=torch.profiler.schedule(wait=1, warmup=1, active=1, repeat=1))
        assert context.get_initial_batch() == 0
        truestep.Trainer(trial, context).fit(max_length=truestep.Batch(6))
    with truestep.init(output_dir=folder, distributed=ranks) as context:
        return context.get_initial_batch(), context.get_tensorboard_path()


@pytest.mark.quick
def test_the_context_answers(tmp_path):
    assert run_ranks(2, ask, tmp_path) == [(6, tmp_path / "tensorboard")] * 2
    found = [len(list(tmp_path.glob(f"tensorboard/{files}"))) for files in ("events.*", "rank-?/events.*", "*.json")]
    assert found == [1, 2, 2]
    assert json.loads((tmp_path / "run.json").read_text())["hparams"]["rate"] == 0.5


class StartsItsGroup(Regression):
    def __init__(self, context):
        assert not dist.is_initialized()
        deepspeed.init_distributed(auto_mpi_discovery=False)
        super().__init__(context, stage=2)


def without_a_group(variable, port, *args, start=False):
    dist.barrier()
    dist.destroy_process_group()
    os.environ.update({variable: "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)})
    if start:
        deepspeed.init_distributed(auto_mpi_discovery=False)
    fit(*args)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.parametrize(
    ("variable", "trial"),
    [("DET_MANUAL_INIT_DISTRIBUTED", StartsItsGroup), ("TRUESTEP_MANUAL_INIT_DISTRIBUTED", Regression)],
)
def test_the_script_starts_the_process_group_before_init_or_in_its_trial(tmp_path, variable, trial):
    run_ranks(2, without_a_group, variable, free_port(), tmp_path, 3, trial, start=trial is Regression, timeout=90)
    assert_same_weights(weights(tmp_path), reference(3)[2].state_dict())
    assert not (tmp_path / "tensorboard").exists()  # enable_tensorboard_logging=False


def test_forgetting_to_start_it_is_an_error(tmp_path):
    variable = "DET_MANUAL_INIT_DISTRIBUTED"
    assert_refused(2, without_a_group, variable, free_port(), tmp_path, 3, saying=[variable, "init_distributed()"])


SCRIPT = """
import sys
import torch
import truestep

with truestep.init(output_dir=sys.argv[1]) as context:
    assert not {"deepspeed", "transformers"} & sys.modules.keys()

    class Trial(truestep.DeepSpeedTrial):
        def __init__(self):
            import deepspeed

            model = torch.nn.Linear(1, 1)
            optimizer, config = torch.optim.SGD(model.parameters()), {"train_batch_size": 1}
            self.engine = context.wrap_model_engine(deepspeed.initialize(None, model, optimizer, config=config)[0])
            assert deepspeed.comm.comm.cdb.shm_comm_op is None

        def build_training_data_loader(self):
            return truestep.DataLoader(torch.ones(4, 1))

        def train_batch(self, batches, epoch_idx, batch_idx):
            self.engine.backward(loss := self.engine(context.to_device(next(batches))).sum())
            self.engine.step()
            return loss

    truestep.Trainer(Trial(), context).fit(max_length=truestep.Epoch(1))
"""


def test_plain_python_imports_deepspeed_only_when_asked_and_builds_nothing(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, script, tmp_path / "run"], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert 'has no "gradient_clipping"' in done.stdout
    assert (tmp_path / "run" / "checkpoint-4" / "code" / "script.py").read_text() == SCRIPT


def test_overwrite_deepspeed_config(tmp_path):
    base = {"optimizer": {"params": {"lr": 1, "betas": [0.9, 0.99]}}, "fp16": False, "kept": {"list": [1]}}
    (path := tmp_path / "config.json").write_text(before := json.dumps(base))
    changes = {"optimizer": {"params": {"betas": [0.5]}}, "fp16": {"enabled": True}, "new": 2}
    for source in (base, path, str(path)):
        merged = truestep.overwrite_deepspeed_config(source, changes)
        assert merged == changes | {"optimizer": {"params": {"lr": 1, "betas": [0.5]}}, "kept": {"list": [1]}}
        merged["kept"]["list"].clear()
    assert json.dumps(base) == before
    path.write_text('{"a": 1, "a": 2}')
    for wrong in (path, tmp_path / "absent.json", [1]):
        with pytest.raises(truestep.TrialError, match="`overwrite_deepspeed_config`"):
            truestep.overwrite_deepspeed_config(wrong, {})


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"batch_size": 3, "shuffle": True},
        lambda: {"batch_size": 3, "shuffle": True, "drop_last": True},
        lambda: {"batch_size": 2, "sampler": torch.utils.data.WeightedRandomSampler(range(1, 11), 7)},
        lambda: {"batch_sampler": [[4], [0, 1, 2], [9, 3]]},
    ],
)
def test_a_loader_goes_on_from_any_position(options):
    def stream(position, count):
        tickets = all_passes(truestep.DataLoader(range(10), **options()), 42, position, full_only=False)
        return [next(tickets) for _ in range(count)]

    whole = stream((0, 0), 12)
    for done, ticket in enumerate(whole, 1):
        assert stream(ticket.end, 12 - done) == whole[done:]
