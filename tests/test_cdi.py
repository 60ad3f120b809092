import json

import pytest

from devplug import DeviceNode, Edits, Mount
from devplug.linux import cdi

NODE = Edits(nodes=[DeviceNode("/dev/a")])
RENAMED = Edits(nodes=[DeviceNode("/dev/a", container_path="/dev/b")])


@pytest.mark.parametrize(
    ("kind", "devices", "version"),
    [
        ("example.com/gpu", {"a0": NODE, "1": Edits()}, "0.3.0"),
        ("example.com/gpu", {"0a": NODE}, "0.5.0"),
        ("example.com/gpu", {"a0": RENAMED}, "0.5.0"),
        ("example.com/g.pu", {"a0": NODE}, "0.6.0"),
    ],
)
def test_the_version_is_the_lowest_that_will_do(tmp_path, kind, devices, version):
    assert len(cdi.write_spec(path := tmp_path / "a.json", kind, devices)) == 1
    assert json.loads(path.read_text())["cdiVersion"] == version


def test_what_a_spec_holds(tmp_path):
    edits = RENAMED.merge(Edits(env={"A": "b=c"}, mounts=[Mount("/m", read_only=True)]))
    cdi.write_spec(path := tmp_path / "a.json", "example.com/gpu", {"a": edits})
    assert json.loads(path.read_text())["devices"][0]["containerEdits"] == {
        "env": ["A=b=c"],
        "deviceNodes": [{"path": "/dev/b", "hostPath": "/dev/a", "permissions": "rw"}],
        "mounts": [{"hostPath": "/m", "containerPath": "/m", "options": ["rbind", "ro"]}],
    }
    assert cdi.read_nodes(path) == {"a": list(RENAMED.nodes)}


@pytest.mark.parametrize(
    ("kind", "name", "edits", "message"),
    [
        ("example.com/a", "x", NODE, "2 to 63"),
        ("3com.com/gpu", "x", NODE, "vendor/class=name"),
        ("example.com/gpu", "x/y", NODE, "vendor/class=name"),
        ("example.com/gpu", "x", Edits(runtime="r"), "cannot carry the runtime of x"),
    ],
)
def test_a_bad_spec_leaves_the_old_one(tmp_path, kind, name, edits, message):
    (path := tmp_path / "a.json").write_text("old")
    with pytest.raises(ValueError, match=message):
        cdi.write_spec(path, kind, {name: edits})
    assert (path.read_text(), cdi.read_nodes(path)) == ("old", {})


def test_a_spec_is_replaced_whole_and_only_when_it_differs(tmp_path):
    cdi.write_spec(path := tmp_path / "a.json", "example.com/gpu", {"a": NODE})
    with path.open() as reader:
        inode = path.stat().st_ino
        cdi.write_spec(path, "example.com/gpu", {"a": NODE})
        assert path.stat().st_ino == inode
        cdi.write_spec(path, "example.com/gpu", {"b": NODE})
        assert json.load(reader)["devices"][0]["name"] == "a"
    cdi.write_spec(path, "example.com/gpu", {"a": Edits()})
    assert list(tmp_path.iterdir()) == []
