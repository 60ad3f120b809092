"""One fixture for each target. pytest loads this for every project, so each is imported on use."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from devplug.testing import Docker, Dra, Kubelet


@pytest.fixture
def kubelet() -> Iterator["Kubelet"]:
    """An embedded kubelet, on real sockets in a scratch directory."""
    from devplug.testing import Kubelet

    with Kubelet() as running:
        yield running


@pytest.fixture
def dra() -> Iterator["Dra"]:
    """An embedded API server, scheduler and kubelet, for the DRA target."""
    from devplug.testing import Dra

    with Dra() as running:
        yield running


@pytest.fixture
def docker() -> Iterator["Docker"]:
    """An embedded Docker engine, for the Docker target."""
    from devplug.testing import Docker

    with Docker() as running:
        yield running
