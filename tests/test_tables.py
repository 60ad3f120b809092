"""The lifecycle cases and the device shapes, on the three embedded targets."""

import contextlib

import pytest
from tables import lifecycle, shapes
from tables.embedded import WORLDS


@pytest.fixture(params=WORLDS)
def world(request, tmp_path):
    with contextlib.closing(WORLDS[request.param](tmp_path)) as made:
        yield made


@pytest.mark.parametrize("case", lifecycle.CASES)
def test_lifecycle(case, world):
    lifecycle.CASES[case](world)


@pytest.mark.parametrize("case", shapes.CASES)
def test_shape(case, world):
    shapes.CASES[case](world)
