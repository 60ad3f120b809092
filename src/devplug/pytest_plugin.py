"""The `kubelet` fixture. pytest loads this for every project, so gRPC is imported on use."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from devplug.testing import Kubelet


@pytest.fixture
def kubelet() -> Iterator["Kubelet"]:
    """An embedded kubelet, on real sockets in a scratch directory."""
    from devplug.testing import Kubelet

    with Kubelet() as running:
        yield running
