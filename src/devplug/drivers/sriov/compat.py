"""The flags of upstream's binary, which follow Go's rules, and of its image's entry point."""

from collections.abc import Sequence
from dataclasses import dataclass, field

_ENTRY_POINT = ("log-level", "log-dir")
_GLOG = ("v", "log_dir", "stderrthreshold", "vmodule", "log_backtrace_at")
_OWN = ("root", "kubelet-dir", "state-dir", "listen", "cdi-dir", "device-info-dir")
WITH_VALUE = ("config-file", "resource-prefix", *_ENTRY_POINT, *_GLOG, *_OWN)
SWITCHES = ("use-cdi", "logtostderr", "alsologtostderr", "why", "help", "h")

_TRUTHS = dict.fromkeys(("1", "t", "true"), True) | dict.fromkeys(("0", "f", "false"), False)


class UnknownFlag(ValueError):
    pass


@dataclass
class Flags:
    values: dict[str, str] = field(default_factory=dict)  # an empty one counts as not given
    switches: set[str] = field(default_factory=set)

    @property
    def config_file(self) -> str:
        return self.values.get("config-file") or "/etc/pcidp/config.json"

    @property
    def log_dir(self) -> str:
        if folder := self.values.get("log-dir"):
            return f"/var/log/{folder}"
        return "" if "logtostderr" in self.switches else self.values.get("log_dir", "")


def parse(arguments: Sequence[str]) -> Flags:
    """Raises ValueError."""
    flags, rest = Flags(), iter(arguments)
    switches: dict[str, str] = {}
    for argument in rest:
        name, equals, value = argument.removeprefix("-").removeprefix("-").partition("=")
        if not argument.startswith("-"):
            raise ValueError(
                f"unexpected argument {argument!r}; a switch takes its value after '='"
            )
        if name in SWITCHES:
            switches[name] = value if equals else "true"
        elif name not in WITH_VALUE:
            raise UnknownFlag(name)
        elif (given := value if equals else next(rest, None)) is None:
            raise ValueError(f"{argument} needs a value")
        else:
            flags.values[name] = given
    if "use-cdi" in switches and not flags.values.keys().isdisjoint(_ENTRY_POINT):
        switches["use-cdi"] = "true"  # the entry point turns it on whatever the value
    for name, value in switches.items():
        if value.lower() not in _TRUTHS:
            raise ValueError(f"--{name} takes true or false, not {value!r}")
        if _TRUTHS[value.lower()]:
            flags.switches.add(name)
    return flags
