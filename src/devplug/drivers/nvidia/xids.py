"""Listens for the driver's XID errors, on a thread of its own."""

import contextlib
import ctypes
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from devplug.drivers.nvidia.cards import Card
from devplug.drivers.nvidia.library import Nvml

_APPLICATION_FAULTS = {13, 31, 43, 45, 68, 109}
_NO_INSTANCE = 0xFFFFFFFF
_WAIT_MS = 1000


class Scope(NamedTuple):
    """A card, or one of its GPU instances, or one compute instance of that."""

    card: str
    gpu_instance: int | None = None
    compute_instance: int | None = None


def counts(environment: Mapping[str, str]) -> Callable[[int], bool]:
    """Which XIDs are faults of the card, by upstream's two variables."""

    def listed(name: str) -> tuple[bool, set[int]]:
        words = [word.strip() for word in environment.get(name, "").lower().split(",")]
        numbers = {int(word) for word in words if re.fullmatch("[0-9]{1,9}", word)}
        return "all" in words or "xids" in words, numbers

    (all_off, off), (all_on, on) = map(
        listed, ("DP_DISABLE_HEALTHCHECKS", "DP_ENABLE_HEALTHCHECKS")
    )
    return lambda xid: all_on or xid in on or not (all_off or xid in off | _APPLICATION_FAULTS)


class Listener:
    def __init__(
        self, nvml: Nvml, on_xid: Callable[[Scope, int], None], on_error: Callable[[str], None]
    ) -> None:
        """`on_error` gets "" when waiting works again. Raises NVMLError."""
        self._nvml, self._on_xid, self._on_error = nvml, on_xid, on_error
        self._events, self._closed = nvml.nvmlEventSetCreate(), threading.Event()
        self._cards: dict[int | None, str] = {}  # by handle, since a lost card tells no UUID
        nvml.nvmlInit()  # the thread's own, which it ends when its last wait has returned
        threading.Thread(target=self._listen, daemon=True, name="devplug-xids").start()

    def subscribe(self, cards: Iterable[Card]) -> dict[str, str]:
        """Why some cards cannot be watched, by UUID. Call it again to retry those."""
        nvml, failures = self._nvml, {}
        for card in cards:
            if card.lost:  # after a reset it needs a new subscription
                self._cards = {key: one for key, one in self._cards.items() if one != card.uuid}
            elif self._cards.get(_address(card.handle)) != card.uuid:
                try:
                    with contextlib.suppress(nvml.NVMLError_NotSupported):
                        kind = nvml.nvmlEventTypeXidCriticalError
                        trial = nvml.nvmlEventSetCreate()  # a failure leaves a set undefined
                        try:
                            nvml.nvmlDeviceRegisterEvents(card.handle, kind, trial)
                        finally:
                            nvml.nvmlEventSetFree(trial)
                        nvml.nvmlDeviceRegisterEvents(card.handle, kind, self._events)
                    self._cards = self._cards | {_address(card.handle): card.uuid}
                except nvml.NVMLError as error:
                    failures[card.uuid] = f"its errors cannot be watched ({error})"
        return failures

    def close(self) -> None:
        self._closed.set()

    def _listen(self) -> None:
        nvml, failing = self._nvml, ""
        while not self._closed.is_set():
            before, failing = failing, ""
            try:
                self._take(nvml.nvmlEventSetWait(self._events, _WAIT_MS))
            except nvml.NVMLError_Timeout:
                pass
            except nvml.NVMLError as error:
                failing = f"cannot wait for XID errors: {error}"
            if failing != before:
                self._on_error(failing)
            if failing:
                self._closed.wait(_WAIT_MS / 1000)
        with contextlib.suppress(nvml.NVMLError):
            nvml.nvmlEventSetFree(self._events)
        with contextlib.suppress(nvml.NVMLError):
            nvml.nvmlShutdown()

    def _take(self, event: Any) -> None:
        if (
            event.eventType == self._nvml.nvmlEventTypeXidCriticalError
            and not self._closed.is_set()
        ):
            card = self._cards.get(_address(event.device))
            instances = event.gpuInstanceId, event.computeInstanceId
            gpu, compute = (None if one == _NO_INSTANCE else one for one in instances)
            card = card or self._nvml.nvmlDeviceGetUUID(event.device)
            self._on_xid(Scope(card, gpu, None if gpu is None else compute), event.eventData)


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value
