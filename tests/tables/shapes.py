"""The shapes of device. Each takes a `World`, and must reach a container on every target."""

from functools import partial

# As a serial number that is read from hardware may be.
VALUES = {
    "EMPTY": "",
    "SHELL": " $HOME $(PATH) `id` 'a' \"b\" \\n \\ ",
    "SEPARATORS": "a=b,c:d;e #f",
    "LINES": "a\nb\r\nc\td\n",
    "CONTROLS": "\x01\x1b\x7f\x85\x9f",
    "UNICODE": "é\xa0\u2028\u2029\ufeff\ufffd\uffff\U0001f50c",
    "YAML": "null",
}


def admit(world, *groups):
    world.plug("neighbour")  # which no owner may get
    world.serve_generic(*groups)
    world.offers(board=1)
    return world.admit(board=1)


def a_node(world):
    world.plug("tty")
    owner = admit(world, {"paths": [{"path": world.path("tty"), "mountPath": "/dev/modem"}]})
    assert owner.nodes() == {"/dev/modem": "tty"}


def a_symlink(world):
    world.plug("tty")
    world.link("by-id/stick", to="tty")
    owner = admit(world, {"paths": [{"path": world.path("by-id/*")}]})
    assert owner.nodes() == {world.path("by-id/stick"): "tty"}


def a_directory(world):
    for name in ("dri/card", "dri/more/render"):
        world.make_special_file(world.path(name))
    owner = admit(world, {"paths": [{"path": world.path("dri"), "mountPath": "/dev/gpu"}]})
    assert owner.nodes() == {"/dev/gpu/card": "card", "/dev/gpu/more/render": "render"}


def a_name_with_colons(world, inside=None):
    world.plug("tty")
    world.link(name := "by-path/pci-0000:00:14.0-usb-0:2:1.0", to="tty")
    rule = {"path": world.path(name)} | ({"mountPath": inside} if inside else {})
    nodes = admit(world, {"paths": [rule]}).nodes()
    assert (nodes[inside or world.path(name)], {*nodes.values()}) == ("tty", {"tty"})


def usb_nodes(world):
    machine = world.with_made_up_sysfs()
    for number, serial in enumerate(("OTHER", world.tag), 2):
        nodes = [("tty", f"{world.tag}/tty{number}"), ("hidraw", f"{world.tag}/hidraw{number}")]
        machine.plug(
            f"1-{number}", "0403", "6001", number, serial, nodes=nodes, make=world.make_node
        )
    wishes = [{"subsystem": "tty", "mountPath": "/dev/modem"}, {"subsystem": "hidraw"}]
    rule = {"vendor": "0403", "product": "6001", "serial": world.tag, "nodes": wishes}
    owner = admit(world, {"usb": [rule]})
    assert owner.nodes() == {"/dev/modem": "tty3", world.path("hidraw3"): "hidraw3"}


def a_mounted_file(world):
    paths = {name: f"/run/{world.tag}/{name}, v2" for name in ("calibration", "log")}
    for name, path in paths.items():
        world.machine.write(path, name)
    rules = [
        {"path": path, "type": "Mount", "mountPath": f"/data/{name}", "readOnly": name != "log"}
        for name, path in paths.items()
    ]
    owner = admit(world, {"paths": rules})
    assert [owner.read(f"/data/{name}") for name in paths] == list(paths)
    assert [owner.can_write(f"/data/{name}") for name in paths] == [False, True]


def variables(world):
    world.plug("tty")
    world.serve(world.device("a", "tty", env=VALUES))
    world.offers(board=1)
    env = world.admit(board=1).env()
    assert {name: env.get(name) for name in VALUES} == VALUES


CASES = {
    case.__name__: case
    for case in (
        a_node,
        a_symlink,
        a_directory,
        a_name_with_colons,
        usb_nodes,
        a_mounted_file,
        variables,
    )
}
CASES["colons_only_on_the_host"] = partial(a_name_with_colons, inside="/dev/modem")
