import os

import pytest

from tests.support.jobs import flags
from tests.support.models import write_rows
from tests.support.ranks import run_ranks
from truestep.cli import verify
from truestep.cli.bench import build_parser
from truestep.config.resolve import resolve_job
from truestep.jobs.flags import resolve_for_tool
from truestep.tools import worker
from truestep.tools.bench import bench


@pytest.mark.quick
def test_each_layout_is_timed_on_the_same_work(tmp_path, tiny_model):
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": list(range(n, n + 40))} for n in range(4, 44)])
    job = flags(model_name_or_path=tiny_model("llama"), train_file=rows, compile="eager", global_batch_size=4)
    (folder := tmp_path / "scratch").mkdir()

    def start(ranks, *arguments):
        return run_ranks(ranks, worker.call, *arguments)[0]

    found = bench(resolve_job(build_parser().parse(job)[0], None), 2, str(folder), start, print)
    assert found[0]["flags"] == "--num_processes 1 --engine torch --compile off"
    assert found[-1]["flags"].endswith("--compile eager")
    assert len({row["matmul_peak"] for row in found}) == len({row["flags"].split()[1] for row in found})
    block = 24 * (24 + 8 + 8 + 24) + 3 * 24 * 37
    operations = 6 * (2 * block + 24 * 97 * 39 / 40)  # a token's, forward and backward
    for row in found:
        assert row["tokens_per_second"] * row["step_seconds"] == pytest.approx(4 * 40)
        assert row["share_of_matmul_peak"] * row["matmul_peak"] / row["tokens_per_second"] == pytest.approx(operations)
        assert resolve_job(build_parser().parse(row["flags"].split())[0], None).layout.compile in ("off", "eager")


@pytest.mark.parametrize("parser", [build_parser, verify.build_parser])
def test_the_tools_ranks_are_kept_off_the_gpus_on_request(parser, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    resolve_for_tool(parser().parse(["--use_cpu"])[0], needs_task=False)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
