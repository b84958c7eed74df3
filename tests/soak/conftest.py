import os

import pytest

# A bare `pytest` must not start a ten-minute run.
collect_ignore_glob = [] if "SOAK_SECONDS" in os.environ else ["test_*.py"]


@pytest.fixture
def seconds():
    """How long to stream."""
    return float(os.environ["SOAK_SECONDS"])
