import json
import os

import pytest

from truestep.cli.train import build_parser
from truestep.config.resolve import resolve_job


@pytest.fixture(autouse=True)
def plain_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith(("ACCELERATE_", "FSDP_", "SLURM_")) or name in ("RANK", "WORLD_SIZE"):
            monkeypatch.delenv(name)


@pytest.fixture
def resolve(tmp_path):
    """`truestep train`'s flags, with a DeepSpeed config if one is given, as a job. `resolve.stated` has the rest."""

    def resolve(flags="", deepspeed=None, world_size=None):
        argv = flags.split() if isinstance(flags, str) else list(flags)
        if deepspeed is not None:
            (tmp_path / "ds.json").write_text(json.dumps(deepspeed))
            argv += ["--deepspeed", "ds.json"]
        resolve.stated, _ = build_parser().parse(argv)
        job = resolve_job(resolve.stated, world_size)
        resolve.notices = "\n".join(resolve.stated.notices)
        return job

    return resolve
