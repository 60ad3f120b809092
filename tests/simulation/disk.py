"""Stands between the ledger and its real files, to crash, fill and lose writes."""

import contextlib
import sqlite3

from devplug.ledger.copies import Copies
from devplug.ledger.store import Store
from devplug.model.errors import Refusal
from simulation.clock import now

_FULL = 2  # of PRAGMA synchronous. With a write-ahead log, any less syncs no commit.


class Disk:
    def __init__(self, world):
        self.full, self.sound_since = False, 0.0
        self._world, self._stores = world, []
        self._ledger = world.settings.state_dir / "ledger.sqlite"
        self._synced = None  # the rows on the disk, while the file has later ones
        self._written_back = {}  # the copies on the disk
        self._wrap(Store, "write", self._write_rows)
        self._wrap(Store, "__init__", self._open)
        self._wrap(Copies, "write", self._write_copies)
        self._wrap(Copies, "remove", self._write_copies)

    def set_full(self, full):
        self.full, self.sound_since = full, float("inf") if full else now()

    def close_files(self):
        while self._stores:
            self._stores.pop().close()

    def write_back(self):
        """The kernel does so by itself, every half minute."""
        self._synced, self._written_back = None, self._copies()

    def lose_unsynced(self):
        if self._synced is not None:
            with contextlib.closing(sqlite3.connect(self._ledger)) as db, db:
                db.execute("DELETE FROM allocations")
                db.executemany("INSERT INTO allocations VALUES (?,?,?,?,?,?,?,?)", self._synced)
        current, earlier = self._copies(), self._written_back
        for path in sorted({*current, *earlier}):
            content = self._world.chance.choice([earlier.get(path), current.get(path), b""])
            path.unlink(missing_ok=True)
            if content is not None:
                path.write_bytes(content)
        self.write_back()

    def lose_ledger(self):
        for path in self._ledger.parent.glob("ledger.sqlite*"):
            path.unlink()

    def _copies(self):
        return {path: path.read_bytes() for path in self._world.top.glob("**/*held/*/*.json")}

    def _wrap(self, kind, name, wrapper):
        real = getattr(kind, name)
        setattr(kind, name, lambda *arguments: wrapper(real, *arguments))

    def _open(self, real, store, *arguments):
        real(store, *arguments)
        self._stores.append(store)

    def _write_rows(self, real, store, rows, deleted):
        self._world.crash_point("before a write of rows")
        if self.full:
            raise Refusal("cannot write the ledger: the disk is full")
        db = store._connect()
        if db.execute("PRAGMA synchronous").fetchone()[0] < _FULL and self._synced is None:
            self._synced = db.execute("SELECT * FROM allocations").fetchall()
        real(store, rows, deleted)
        self._world.crash_point("after a write of rows")

    def _write_copies(self, real, copies, items):
        if not (items := list(items)):
            return real(copies, items)
        self._world.crash_point("before a write of copies")
        result = real(copies, items)
        self._world.files_changed(f"{copies.shared[-1]}/{self._world.target}/any.json")
        self._world.crash_point("after a write of copies")
        return result
