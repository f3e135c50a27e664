import pytest
from harness import Autopar


@pytest.fixture
def autopar(tmp_path):
    return Autopar(tmp_path)
