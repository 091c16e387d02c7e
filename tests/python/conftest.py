import pytest

from tests.support.reference import OPTIMIZERS


@pytest.fixture
def flags(tmp_path):
    fast = {"compile": "off", "report_to": "none", "mixed_precision": "no"}
    return fast | OPTIMIZERS["sgd"] | {"global_batch_size": 7, "shuffle": False, "output_dir": tmp_path / "run"}
