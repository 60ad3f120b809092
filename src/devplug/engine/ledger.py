"""One plugin's allocations, in memory and, where they must outlive the process, on disk."""

import dataclasses
import json
import threading
from typing import TYPE_CHECKING, Any

from devplug.engine.services import Services
from devplug.ledger.records import Record

if TYPE_CHECKING:
    from devplug.ledger.store import Store


class Ledger:
    """A write that the disk refuses raises Refusal and changes nothing."""

    def __init__(self) -> None:
        self._records: dict[str, Record] = {}
        self._store: Store | None = None
        self.strays: dict[str, str] = {}  # why a resource that another plugin left cannot be used
        self._lock = threading.RLock()  # hooks remember things from their own threads

    @property
    def durable(self) -> bool:
        return self._store is not None

    def open(self, services: Services, plugin: str) -> bool:
        """Load the stored allocations. False while another process serves this plugin."""
        from devplug.ledger.store import Store

        store = Store(services.state_dir, plugin, services.target)
        if (records := store.claim()) is None:
            return False
        if services.keeps_every_allocation:  # the kubelet would tell of them itself
            self.strays = {
                resource: f"the ledger has allocations of it under the plugin name {name!r}; "
                "serve it under that name until they have ended"
                for name, resource in store.holders()
                if name not in services.plugins and not store.is_served(name)
            }
        with self._lock:
            self._store = store
            self._records.update({record.allocation.id: record for record in records})
        return True

    def close(self) -> None:
        with self._lock:
            if self._store:
                self._store.close()

    def records(self) -> list[Record]:
        with self._lock:
            return list(self._records.values())

    def add(self, record: Record) -> None:
        with self._lock:
            if self._store:
                self._store.put(record)
            self._records[record.allocation.id] = record

    def update(self, record: Record, **changes: Any) -> None:
        with self._lock:
            if self._store and record.allocation.id in self._records:
                self._store.put(dataclasses.replace(record, **changes))
            vars(record).update(changes)

    def amend(self, record: Record, **changes: Any) -> None:
        """Change fields of the allocation itself."""
        with self._lock:
            self.update(record, allocation=dataclasses.replace(record.allocation, **changes))

    def remove(self, record: Record) -> None:
        with self._lock:
            if self._store:
                self._store.delete(record)
            self._records.pop(record.allocation.id, None)

    def remember(self, allocation_id: str, values: dict[str, Any]) -> None:
        if not self.durable:
            raise RuntimeError("remember() needs a ledger: define release() or assigned()")
        values = json.loads(json.dumps(values))  # the same before and after a restart
        with self._lock:
            if (record := self._records.get(allocation_id)) is None:
                raise LookupError(f"allocation {allocation_id} has been released")
            self.amend(record, memo={**record.allocation.memo, **values})
