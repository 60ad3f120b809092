"""The ledger's file. Imported only for plugins that need one."""

import contextlib
import fcntl
import json
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from devplug.ledger.records import Record, allocation_from_json, to_json
from devplug.model.errors import Refusal

VERSION = 1

_SCHEMA = """CREATE TABLE allocations (
    id TEXT PRIMARY KEY,
    plugin TEXT NOT NULL,
    target TEXT NOT NULL,
    state TEXT NOT NULL,
    created REAL NOT NULL,
    announced INTEGER NOT NULL,
    allocation TEXT NOT NULL,
    notes TEXT NOT NULL
)"""


class Store:
    """One plugin's rows. Only one process at a time may use them: see `claim`."""

    def __init__(self, state_dir: Path, plugin: str, target: str) -> None:
        self._path = state_dir / "ledger.sqlite"
        self._key = plugin, target
        self._open = contextlib.ExitStack()

    def claim(self) -> list[Record] | None:
        """Open the file and return the rows, or None while another process has them."""
        cure = "give --state-dir a writable directory, or restore the file from a backup"
        with self._explained("open", cure), contextlib.ExitStack() as opened:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = _private(self._lock_path(self._key[0]))
            opened.callback(os.close, lock)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return None
            if not self._path.exists():  # closing a descriptor would drop SQLite's locks
                os.close(_private(self._path))  # SQLite gives its side files the same mode
            self._db = sqlite3.connect(
                self._path, timeout=2, isolation_level=None, check_same_thread=False
            )
            opened.callback(self._db.close)
            self._prepare()
            records = self._read()
            self._open = opened.pop_all()
            return records

    def holders(self) -> list[tuple[str, str]]:
        """Each plugin name and resource that has a row on this target."""
        query = "SELECT plugin, json_extract(allocation, '$.resource') FROM allocations"
        with self._explained("read", "restore the file from a backup"):
            where = "WHERE target = ? AND json_valid(allocation)"
            return self._db.execute(f"{query} {where}", self._key[1:]).fetchall()

    def is_served(self, plugin: str) -> bool:
        """Whether some process has claimed that plugin's rows."""
        with contextlib.suppress(FileNotFoundError), self._lock_path(plugin).open("rb") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def put(self, record: Record) -> None:
        body = json.dumps(record.allocation, default=to_json)
        row = record.allocation.id, *self._key, record.state, record.created, record.announced
        self._write(
            "INSERT OR REPLACE INTO allocations VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            (*row, body, json.dumps(record.notes)),
        )

    def delete(self, record: Record) -> None:
        self._write("DELETE FROM allocations WHERE id = ?", (record.allocation.id,))

    def close(self) -> None:
        self._open.close()

    def _lock_path(self, plugin: str) -> Path:
        return self._path.with_name(f"{plugin}.{self._key[1]}.lock")

    def _prepare(self) -> None:
        self._db.execute("BEGIN IMMEDIATE")
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise Refusal(
                f"the ledger {self._path} has format {version}, and this devplug reads up to "
                f"{VERSION}; run the newer devplug that wrote it"
            )
        if version == 0:
            self._db.execute(_SCHEMA)
            self._db.execute(f"PRAGMA user_version = {VERSION}")
        self._db.execute("COMMIT")
        self._db.execute("PRAGMA journal_mode = WAL")  # one sync for each write
        self._db.execute("PRAGMA synchronous = FULL")

    def _read(self) -> list[Record]:
        rows = self._db.execute(
            "SELECT allocation, state, created, announced, notes FROM allocations "
            "WHERE plugin = ? AND target = ? ORDER BY created",
            self._key,
        )
        try:
            return [
                Record(
                    allocation_from_json(json.loads(body)),
                    state,
                    created,
                    bool(announced),
                    json.loads(notes),
                )
                for body, state, created, announced, notes in rows
            ]
        except (ValueError, TypeError, KeyError) as error:
            raise sqlite3.DataError(f"a row is damaged ({error!r})") from error

    def _write(self, statement: str, values: tuple[object, ...]) -> None:
        with self._explained("write", "check that its disk is writable and has room"):
            self._db.execute(statement, values)

    @contextlib.contextmanager
    def _explained(self, verb: str, cure: str) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise Refusal(f"cannot {verb} the ledger {self._path}: {error}; {cure}") from error


def _private(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
