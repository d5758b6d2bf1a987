import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("support")

from support import Job  # noqa: E402


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.fixture(scope="session")
def corpus():
    folder = os.environ.get("MEMGAUGE_CORPUS")
    if not folder:
        pytest.skip("MEMGAUGE_CORPUS does not name a folder of real snapshots")
    return Path(folder)
