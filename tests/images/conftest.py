import pytest

from tests.support.images import save_vlm


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    """`vlm("llava")` is the folder of a tiny random model of that family, with its processor."""
    root = tmp_path_factory.mktemp("vlms")
    return lambda family: root / family if (root / family).exists() else save_vlm(root / family, family)
