import pytest
from cameras import Cameras

from devplug.testing import discover


@pytest.fixture
def root(tmp_path):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/video0").touch()
    return tmp_path


def test_the_camera_is_found(root):
    assert list(discover(Cameras(), root=root).pools["example.com/camera"].by_id) == ["video0"]


@pytest.mark.parametrize("name", ["kubelet", "dra", "docker"])
def test_a_container_gets_a_camera(name, request, root):
    target = request.getfixturevalue(name)
    target.serve(Cameras(), root=root)
    pod = target.admit({"example.com/camera": 1})
    assert [node.host_path for node in pod.edits.nodes] == ["/dev/video0"]
