from pathlib import Path

from boards import Boards


def test_the_scratch_directory_lives_as_long_as_the_pod(kubelet, tmp_path):
    (tmp_path / "dev").mkdir()
    for name in ("ttyACM0", "ttyACM1"):
        (tmp_path / "dev" / name).touch()
    section = {"scratchDir": str(tmp_path / "scratch"), "reserved": ["ttyACM0"]}
    kubelet.serve(Boards.from_config(section), root=tmp_path)

    pod = kubelet.admit({"example.com/board": 1}, name="flasher")
    assert pod.ids == ["ttyACM1"]
    owner = Path(pod.edits.mounts[0].host_path, "owner")
    kubelet.wait(lambda: owner.exists() and owner.read_text() == "pod default/flasher\n")

    kubelet.delete(pod)
    kubelet.wait(lambda: not owner.parent.exists())
