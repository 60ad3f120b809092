"""The host's half of `guest-link` and `guest-usb`: only QEMU can touch the hardware."""

import itertools

from ..realnode.failure import Failure
from .layout import LAYOUT
from .machine import Machine
from .qemu import USB_BUS

CABLED = [card.id for card in LAYOUT.cards if card.model in ("igb", "e1000e")]


class Hotplug:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._sticks = {device.id for device in LAYOUT.usb if device.model == "usb-serial"}
        self._backends = (f"hotplug{n}" for n in itertools.count())

    def obey(self, argv: list[str]) -> None:
        match argv:
            case ["guest-link", card, "down" | "up" as state] if card in CABLED:
                self._machine.ask("set_link", name=card, up=state == "up")
            case ["guest-link", *_]:
                raise Failure(f"usage: guest-link {'|'.join(CABLED)} down|up")
            case ["guest-usb", "add", name, port, serial]:
                self._plug(name, port, serial)
            case ["guest-usb", "del", name]:
                self._unplug(name)
            case _:
                raise Failure("usage: guest-usb add ID PORT SERIAL | guest-usb del ID")

    def _plug(self, name: str, port: str, serial: str) -> None:
        # Never reused, because QEMU frees an unplugged stick's backend only some time later.
        backend = next(self._backends)
        self._machine.ask("chardev-add", id=backend, backend={"type": "null", "data": {}})
        stick = {"driver": "usb-serial", "id": name, "serial": serial, "always-plugged": True}
        self._machine.ask("device_add", bus=USB_BUS, port=port, chardev=backend, **stick)
        self._sticks.add(name)

    def _unplug(self, name: str) -> None:
        if name not in self._sticks:  # QEMU would as readily remove a card
            raise Failure(f"no serial stick {name!r} is plugged in")
        self._machine.ask("device_del", id=name)
        self._sticks.remove(name)
