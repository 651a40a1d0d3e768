from collections.abc import Iterator

import pytest

from tests.training.members import Cluster, running_cluster


@pytest.fixture
def cluster() -> Iterator[Cluster]:
    with running_cluster() as running:
        yield running
