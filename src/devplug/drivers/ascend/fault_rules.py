"""How grave each fault code is, from the vendor's two files or from its ConfigMap."""

import contextlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from devplug.drivers.ascend.hardware import DROPPED

QUARANTINE, SEPARATE, PRE_SEPARATE = "ManuallySeparateNPU", "SeparateNPU", "PreSeparateNPU"
HARMLESS = ("SubHealthFault", "NotHandleFault", "NormalNPU")
LEVELS = (  # worst first
    *(QUARANTINE, SEPARATE, PRE_SEPARATE),
    *("RestartNPU", "FreeRestartNPU", "RestartBusiness", "RestartRequest"),
    *HARMLESS,
)
LINK_DOWN = 0x81078603

_BUILT_IN = {
    "NotHandleFault": """
        4C1F8608 80818200 80818201 80818202 80818203 80818204 80818205 80A18005 80A18006 80A38003
        80A38006 80A58003 80A58006 80B78005 80B78006 80B98006 80BD8006 80C98006 80CB8006 80CD8003
        80CD8006 80D38009 80DD8007 80DD8008 80DE0200 80DE1803 80DE1805 80DF8006 80DF8400 80DF8401
        80E00209 80E01805 80E01809 80E18006 80E1800F 80E18400 80E18401 80E21007 80E38003 80E38009
        80F18003 80F18006 80F38003 80F38006 80F78006 80F7860C 80FB8000 81078008 81078603 81318006
        81338004 81338006 81358009 813B8004 813B8006 813D8009 81478004 81478006 81498009 814D8006
        814F8004 814F8006 81578004 81578006 815F8004 815F8006 81618009 816F8004 816F8006 81718009
        817F8004 817F8006 81938004 81938006 81958004 81958006 81978004 81978006 81998006 819B8003
        819B8006 819B800D 819D8000 81A44E00 81AF8004 81B18603 81B38004 81B58004 8C1F8608 8C1F8609
        8C1F860B 8C2FA009 A2140007 A2140008 A2140009 A214000A A214000B A214000D A4025021 A4025041
        A4025061 A4025081 A40250E1 A4025101 A4028801 A4140007 A4140008 A4140009 A414000A A414000B
        A414000C A414000D A4303002 A60250C1
    """,
    "SubHealthFault": """
        80818C06 80DE0207 80E18405 80E20207 81078605 819B8605 81A3880C 81AD8605 81B18605 8C1F860A
        8C2FA001
    """,
}


class Recurrence(NamedTuple):
    times: int
    seconds: float


class Rules(NamedTuple):
    levels: Mapping[int, str]
    recurrences: Mapping[int, Recurrence]  # that put a chip into quarantine

    def level(self, code: int) -> str:
        return SEPARATE if code == DROPPED else self.levels.get(code, SEPARATE)


def load(
    directory: Path, overrides: Mapping[str, str], report: Callable[[str, str | None], None]
) -> Rules:
    """A text that is wrong is reported, and the next source stands in for it."""

    def first(name: str, parse: Callable[[Any], Mapping[int, Any]]) -> Mapping[int, Any] | None:
        texts = {"the ConfigMap mindx-dl-fault-config": overrides.get(name, "").encode()}
        with contextlib.suppress(OSError):
            texts[str(directory)] = (directory / name).read_bytes()
        parsed, problem = None, None
        for source, text in texts.items():
            try:
                parsed = parse(json.loads(text)) if text and parsed is None else parsed
            except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
                problem = f"ignoring {name} in {source}, which is not in its format: {error!r:.200}"
        report(name, problem)
        return parsed

    built_in = {f"{level}Codes": codes.split() for level, codes in _BUILT_IN.items()}
    return Rules(
        first("faultCode.json", _levels) or _levels(built_in),
        first("faultCustomization.json", _recurrences) or {},
    )


def _levels(table: dict[str, Any]) -> dict[int, str]:
    """A code that stands under two levels has the worse one."""
    if not any(f"{level}Codes" in table for level in LEVELS):
        raise ValueError("expected keys such as NotHandleFaultCodes")
    return {code: one for one in reversed(LEVELS) for code in _codes(table.get(f"{one}Codes"))}


def _recurrences(table: dict[str, Any]) -> dict[int, Recurrence]:
    return {
        code: Recurrence(max(int(rule["Times"]), 1), float(rule["TimeWindow"]))
        for rule in table.get("FaultFrequency") or ()
        if rule["FaultHandling"] == QUARANTINE
        for code in _codes(rule["EventId"])
    }


def _codes(listed: object) -> list[int]:
    if not isinstance(listed, list | None):
        raise TypeError("expected a list of hex codes")
    return [int(code, 16) for code in listed or ()]
