"""These tests change the machine's hardware, so they run only in the guest: `make e2e-vm`."""

import shutil

import pytest


@pytest.fixture(scope="session", autouse=True)
def in_the_guest():
    if not shutil.which("guest-link"):
        pytest.exit("these tests need the emulated machine: run `make e2e-vm`", 2)
