"""A device on its way from one claim to the next."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
from stand_ins import wait
from tables.lifecycle import hold_one

from devplug.targets.dra.preparer import Preparer


@pytest.mark.parametrize("world", ["dra"], indirect=True)
def test_a_prepare_waits_for_a_force_deleted_pod_to_stop(world, monkeypatch):
    usual = world._settings()
    patient = dataclasses.replace(usual, dra=dataclasses.replace(usual.dra, handover=60))
    monkeypatch.setattr(world, "_settings", lambda: patient)
    first, tries, make_way = hold_one(world), [], Preparer._make_way
    monkeypatch.setattr(Preparer, "_make_way", lambda *call: tries.append(1) or make_way(*call))
    world._fixture.delete(first._pod)
    with ThreadPoolExecutor() as pool:
        second = pool.submit(world.admit, board=1)
        wait(lambda: len(tries) > 1)
        assert not world.calls("release")
        world.machine.end_pod(first._pod.uid)
    assert second.result().hardware() == {"tty"}
