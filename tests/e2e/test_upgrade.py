"""From the last release to this code and back, while owners run."""

import itertools
import subprocess
import sys
from functools import partial

import pytest
from e2e import side_by_side
from e2e.worlds import WORLDS
from machines import REPOSITORY
from tables.lifecycle import CHANGES, hold_one, passes_on_only_at_the_end

RELEASE = "2841eb7"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The directory from which that release is imported."""
    command = ["git", "-C", REPOSITORY, "archive", RELEASE, "src"]
    try:
        archive = subprocess.run(command, capture_output=True, check=True).stdout
    except (FileNotFoundError, subprocess.CalledProcessError):
        pytest.skip(f"needs git, and a history that has the release {RELEASE}")
    source = tmp_path_factory.mktemp("release") / "src"
    subprocess.run(["tar", "-x", "-C", source.parent], input=archive, check=True)
    probe = [sys.executable, "-c", "import devplug; print(devplug.__file__)"]
    found = subprocess.check_output(probe, env={"PYTHONPATH": source}, text=True)
    assert found.startswith(str(source))
    return source


def the_owner_stays(world, switch, plugin):
    def shown():
        return [(one["id"], one["ids"], one["owner"]) for one in world.status()["allocations"]]

    owner, before = hold_one(world, plugin), shown()
    switch()
    if plugin == "Tracked":
        assert shown() == before != []
    passes_on_only_at_the_end(world, owner, meanwhile=1)


def the_owner_stays_through_a_change(world, switch, plugin):
    """The release kept no footprint, so one must be made from what it left."""
    owner = hold_one(world, plugin)
    switch()
    world.serve(CHANGES["alias"](world))
    passes_on_only_at_the_end(world, owner, meanwhile=0)


def generic_ids_stay(world, switch):
    def ids():
        return [device["id"] for pool in world.status()["pools"] for device in pool["devices"]]

    world.plug("tty0", "tty1")
    world.serve_generic({"paths": [{"path": world.path("tty*")}]})
    world.offers(board=2)
    first, before = world.admit(board=1), ids()
    switch()
    world.offers(board=2)
    assert ids() == before
    assert world.admit(board=1).hardware() == {"tty0", "tty1"} - first.hardware()
    world.refusal(board=1)


def waiters_keep_their_places(world, switch):
    def queue():
        return [waiter["pid"] for waiter in world.status()["queue"]]

    owner = hold_one(world)
    waiters, before = [world.enqueue(board=1) for _ in range(2)], queue()
    with world.clients_paused():  # so that only queue.json can tell of them
        switch()
        assert queue() == before
    for number, waiter in enumerate(waiters, 1):
        assert (len(queue()), len(world.ids("allocate"))) == (3 - number, number)
        owner.end()
        owner = waiter()
        assert owner.hardware() == {"tty"}
        assert world.ids("release") == world.ids("allocate")[:number]


CASES = {
    "with_release": partial(the_owner_stays, plugin="Tracked"),
    "without_release": partial(the_owner_stays, plugin="Untracked"),
    "generic": generic_ids_stay,
    "change_with_release": partial(the_owner_stays_through_a_change, plugin="Tracked"),
    "change_without_release": partial(the_owner_stays_through_a_change, plugin="Untracked"),
    "queue": waiters_keep_their_places,
}
# The versions that serve in turn. The owner comes under the first.
COURSES = {
    "upgrade": ("released", "current"),
    "rollback": ("current", "released"),
    "there_and_back": ("released", "current", "released"),
}


def applies(course, case, target):
    if case.startswith("change"):  # the release gets these wrong
        return COURSES[course][-1] == "current"
    if case == "queue":
        return target == "docker"
    return case == "with_release" or course != "there_and_back"


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory, released):
    def play(world, course, case):
        first, *later = (released if one == "released" else None for one in COURSES[course])
        world.source, world.crashes = first, False

        def switch():
            for source in later:
                world.source = source
                world.restart()

        CASES[case](world, switch)

    with side_by_side.started(request, tmp_path_factory, play) as futures:
        yield futures


@pytest.mark.parametrize(
    ("course", "case", "target"),
    [one for one in itertools.product(COURSES, CASES, WORLDS) if applies(*one)],
)
def test_owners_live_through(course, case, target, runs, request):
    runs[request.node.name].result()
