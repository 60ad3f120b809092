from cameras import Cameras


def test_a_pod_gets_a_camera(kubelet, tmp_path):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/video0").touch()
    kubelet.serve(Cameras(), root=tmp_path)
    pod = kubelet.admit({"example.com/camera": 1})
    assert [node.host_path for node in pod.edits.nodes] == ["/dev/video0"]
