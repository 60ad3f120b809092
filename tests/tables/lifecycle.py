"""The lifecycle cases. Each takes a `World`, and must hold on every target."""

from functools import partial

# What becomes of the device "a" of the resource "board", whose node is "tty".
CHANGES = {
    "id": lambda world: world.device("b", "tty"),
    "group": lambda world: world.device("a-ctl", "tty", "ctl"),
    "path": lambda world: world.device("a", "tty", resource="modem", inside="/dev/modem"),
    "alias": lambda world: world.device("b", "by-id/stick"),
    "resource": lambda world: world.device("a", "tty", resource="modem"),
    "sharing": lambda world: world.device("a", "tty", replicas=2),
}


def hold_one(world, plugin="Tracked"):
    world.plugin = plugin
    world.plug("tty", "ctl")
    world.link("by-id/stick", to="tty")
    world.serve(world.device("a", "tty"))
    world.offers(board=1)
    owner = world.admit(board=1)
    assert owner.hardware() == {"tty"}
    if plugin == "Tracked":
        world.wait(lambda: world.calls("assigned"), "assigned")
    return owner


def passes_on_only_at_the_end(world, owner, resource="board", *, meanwhile, afterwards=1):
    """The counts are of healthy IDs. A held ID stays healthy, since the target counts it."""
    (allocation,) = world.ids("allocate")
    world.offers(**{resource: meanwhile})
    world.refusal(**{resource: 1})
    assert (world.ids("allocate"), world.ids("release")) == ([allocation], [])
    owner.end()
    world.offers(**{resource: afterwards})
    assert "tty" in world.admit(**{resource: 1}).hardware()
    if world.plugin == "Tracked":
        steps = [one for one in world.events() if one["hook"] in ("allocate", "release")]
        assert [one["hook"] for one in steps[2:]] == ["release"] * 2 + ["allocate"] * 2
        assert world.ids("release") == [allocation]


def hooks_come_in_order_under_one_id(world):
    owner = hold_one(world)
    assert [one["owner"]["name"] for one in world.status()["allocations"]] == [owner.name]
    assert not world.calls("release")
    owner.end()
    world.wait(lambda: world.calls("release"), "release")
    world.wait(lambda: not world.status()["allocations"], "an empty ledger")
    calls = [one for one in world.events() if one["done"] and "id" in one]
    first, *between, last = (one["hook"] for one in calls)
    assert (first, sorted(between), last) == ("allocate", ["assigned", "pre_start"], "release")
    assert len({one["id"] for one in calls}) == 1
    assert [world.calls(hook)[0]["owner"] for hook in ("assigned", "release")] == [owner.name] * 2


def one_id_without_a_release_hook(world):
    hold_one(world, "Untracked")
    assert world.ids("pre_start") == world.ids("allocate") != []


def the_owner_ends(world):
    passes_on_only_at_the_end(world, hold_one(world), meanwhile=1)


def the_owner_ends_while_the_daemon_is_away(world):
    owner = hold_one(world)
    world.stop()
    owner.end()
    world.start()
    assert world.wait(lambda: world.ids("release"), "release") == world.ids("allocate")


def the_daemon_restarts_under_an_owner(world, plugin):
    owner = hold_one(world, plugin)
    world.restart()
    passes_on_only_at_the_end(world, owner, meanwhile=1)


def allocate_fails(world):
    world.plug("tty")
    world.serve(world.device("a", "tty"), failing=1)
    world.offers(board=1)
    assert "the firmware is asleep" in world.refusal(board=1)
    assert world.wait(lambda: world.ids("release"), "release") == world.ids("allocate")
    assert not world.calls("pre_start")
    assert world.admit(board=1).hardware() == {"tty"}


def serve_two_resources(world, **settings):
    world.plug("tty", "eth")
    world.serve(world.device("a", "tty"), world.device("b", "eth", resource="nic"), **settings)
    world.offers(board=1, nic=1)


def one_of_two_resources_is_taken(world):
    serve_two_resources(world)
    world.admit(nic=1)
    world.refusal(board=1, nic=1)
    assert world.admit(board=1).hardware() == {"tty"}


def the_second_of_two_resources_fails(world):
    serve_two_resources(world, failing=2)
    assert "the firmware is asleep" in world.refusal(board=1, nic=1)
    abandoned = world.ids("allocate")
    assert world.admit(board=1, nic=1).hardware() == {"tty", "eth"}
    assert (len(abandoned), sorted(world.ids("release"))) == (2, sorted(abandoned))


def held_through_a_change(world, change, plugin, *, away=False):
    owner = hold_one(world, plugin)
    if away:
        world.stop()
    world.serve(changed := CHANGES[change](world))
    resource, count = changed["resource"].partition("/")[2], changed["replicas"] or 1
    passes_on_only_at_the_end(world, owner, resource, meanwhile=0, afterwards=count)


def a_held_card_is_repartitioned(world):
    """Its slices have IDs and nodes of their own."""
    owner = hold_one(world)
    world.plug("slice")
    world.serve(world.device("a1", "slice", resource="slice", parent="a"))
    world.offers(slice=0)
    world.refusal(slice=1)
    owner.end()
    world.offers(slice=1)
    assert world.admit(slice=1).hardware() == {"slice"}
    world.serve(world.device("a", "tty"))
    world.offers(board=0)


def an_unplug_pairs_the_nodes_anew(world):
    world.plug("cam0", "cam1", "mic0", "mic1")
    world.serve_generic({"paths": [{"path": world.path("cam*")}, {"path": world.path("mic*")}]})
    world.offers(board=2)
    owner = world.admit(board=1)
    world.unplug("cam0")  # cam1 now goes with mic0, and the owner has one of the two
    world.offers(board=0)
    world.refusal(board=1)
    owner.end()
    world.offers(board=1)
    assert world.admit(board=1).hardware() == {"cam1", "mic0"}


def sticks_renumber(world):
    def number(first, second):
        world.link("by-id/first", to=first)
        world.link("by-id/second", to=second)

    world.plug("tty0", "tty1")
    number("tty0", "tty1")
    world.serve_generic({"paths": [{"path": world.path("by-id/*")}]})
    world.offers(board=2)
    owner = world.admit(board=1)
    number("tty1", "tty0")  # the free stick now has the node that the owner can open
    world.offers(board=1)
    world.refusal(board=1)
    owner.end()
    world.offers(board=2)
    nodes = world.admit(board=2).nodes()
    assert nodes == {world.path("by-id/first"): "tty1", world.path("by-id/second"): "tty0"}


def replicas_share_a_node(world):
    world.plug("tty")
    world.serve(world.device("a", "tty", replicas=2))
    world.offers(board=2)
    first, second = world.admit(board=1), world.admit(board=1)
    assert first.hardware() == second.hardware() == {"tty"}
    world.refusal(board=1)
    first.end()
    assert world.wait(lambda: world.ids("release"), "release") == world.ids("allocate")[:1]
    assert world.admit(board=1).hardware() == {"tty"}


def devices_share_a_control_node(world):
    world.plug("gpu0", "gpu1", "ctl", "memory")
    devices = world.device("a", "gpu0", "ctl"), world.device("b", "gpu1", "ctl")
    world.serve(*devices, common=[world.path("memory")])
    world.offers(board=2)
    first, second = world.admit(board=1), world.admit(board=1)
    one, other = first.hardware(), second.hardware()
    assert (one & other, one ^ other) == ({"ctl", "memory"}, {"gpu0", "gpu1"})
    first.end()
    assert world.wait(lambda: world.ids("release"), "release") == world.ids("allocate")[:1]


def two_resources_offer_one_node(world):
    """That shares it on Kubernetes, and does not on Docker."""
    world.plug("tty")
    world.serve(world.device("a", "tty"), world.device("b", "tty", resource="modem"))
    world.offers(board=1, modem=1)
    owner = world.admit(board=1)
    if world.target == "docker":
        passes_on_only_at_the_end(world, owner, "modem", meanwhile=0)
    else:
        assert world.admit(modem=1).hardware() == owner.hardware() == {"tty"}


def two_resources_offer_a_directory_and_a_node_in_it(world):
    """As generic-device-plugin's own manifest does with /dev/snd."""
    world.make_special_file(world.path("snd/pcm"))
    world.serve(world.device("a", "snd"), world.device("b", "snd/pcm", resource="modem"))
    world.offers(board=1, modem=1)
    owner = world.admit(board=1)
    if world.target == "docker":
        world.offers(modem=0)
    else:
        assert world.admit(modem=1).hardware() == owner.hardware() == {"pcm"}


def releases_of_other_devices_reject_no_one(world):
    """Each takes a third of the deadline, and together they take twice as long as it."""
    world.hook_timeout = 3 * world.pace
    counts = {f"part{number}": 1 for number in range(6)}
    world.plug("tty", *counts)
    parts = (world.device(name, name, resource=name) for name in counts)
    world.serve(world.device("a", "tty"), *parts, slow={"release": world.pace})
    world.offers(board=1, **counts)
    owner = world.admit(**counts)
    world.wait(lambda: len(world.calls("assigned")) == len(counts), "assigned")
    owner.end()
    world.wait(lambda: any(one["hook"] == "release" for one in world.events()), "a release")
    assert world.admit(board=1).hardware() == {"tty"}


def a_reload_holds_hooks_until_the_first_discovery(world):
    world.plug("tty0", "tty1")
    devices = world.device("a", "tty0"), world.device("b", "tty1")
    world.serve(*devices)
    world.offers(board=2)
    world.configure(*devices, slow={"start": 1.5 * world.pace, "discover": world.pace})

    def steps():
        return [(one["hook"], one["done"]) for one in world.events() if one["edition"] == 2]

    world.wait(steps, "the new instance")
    assert len(world.admit(board=1).hardware()) == 1
    assert steps()[:4] == [(hook, done) for hook in ("start", "discover") for done in (False, True)]
    assert ("allocate", True) in steps()


def lost_capacity_is_a_problem(world, *, generic):
    """The generic driver keeps an empty pool, and the other plugin none."""

    def told():
        return any(world.resource("board") in one for one in world.status()["problems"])

    world.plug("tty")
    if generic:
        world.serve_generic({"paths": [{"path": world.path("tty")}]})
    else:
        world.serve(world.device("a", "tty"))
    world.offers(board=1)
    world.wait(lambda: not told(), "a status without problems")
    world.unplug("tty")
    world.offers(board=0)
    assert told(), world.status()
    world.plug("tty")
    world.offers(board=1)
    world.wait(lambda: not told(), "the problem's end")


CASES = {
    case.__name__: case
    for case in (
        releases_of_other_devices_reject_no_one,
        a_reload_holds_hooks_until_the_first_discovery,
        hooks_come_in_order_under_one_id,
        one_id_without_a_release_hook,
        the_owner_ends,
        the_owner_ends_while_the_daemon_is_away,
        allocate_fails,
        one_of_two_resources_is_taken,
        the_second_of_two_resources_fails,
        an_unplug_pairs_the_nodes_anew,
        sticks_renumber,
        a_held_card_is_repartitioned,
        replicas_share_a_node,
        devices_share_a_control_node,
        two_resources_offer_one_node,
        two_resources_offer_a_directory_and_a_node_in_it,
    )
}
CASES["an_empty_pool_is_a_problem"] = partial(lost_capacity_is_a_problem, generic=True)
CASES["a_vanished_pool_is_a_problem"] = partial(lost_capacity_is_a_problem, generic=False)
for plugin, suffix in (("Tracked", "with_release"), ("Untracked", "without_release")):
    held = partial(held_through_a_change, plugin=plugin)
    CASES[f"restart_{suffix}"] = partial(the_daemon_restarts_under_an_owner, plugin=plugin)
    CASES[f"restart_with_a_new_alias_{suffix}"] = partial(held, change="alias", away=True)
    CASES |= {f"change_of_{change}_{suffix}": partial(held, change=change) for change in CHANGES}
