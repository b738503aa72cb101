import contextlib

import pytest

from tests.launch.support import Launchers


@pytest.fixture
def launch(tmp_path):
    with contextlib.closing(Launchers(tmp_path)) as launchers:
        yield launchers
