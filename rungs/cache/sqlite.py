"""The cache in a SQLite file, which several processes may share. One thread does all the work."""

import asyncio
import os
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_random

from fallback_ladder.rungs.cache.entry import (
    ENTRY_OVERHEAD_BYTES,
    FORMAT_VERSION,
    CacheError,
    Entry,
    Page,
    Write,
    name_list,
)
from fallback_ladder.rungs.folders import cache_folder

T = TypeVar("T")

APPLICATION_ID = 0x464C4144  # "FLAD"
_BUSY_SECONDS = 2
_FILES = ("-wal", "-shm", "")
# Keys are hashes, so writes touch random pages of the index. A large page cache and rare checkpoints make that cheap.
_SETTINGS = """
PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA cache_size = -16000;
PRAGMA wal_autocheckpoint = 8000; PRAGMA journal_size_limit = 50000000;
"""
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS answers (
    key BLOB NOT NULL UNIQUE, ladder TEXT NOT NULL, stored_at REAL NOT NULL, size INTEGER NOT NULL,
    rungs TEXT NOT NULL, lowest TEXT NOT NULL, answer BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS oldest ON answers (ladder, stored_at, size);
CREATE TABLE IF NOT EXISTS sizes (ladder TEXT PRIMARY KEY, size INTEGER NOT NULL);
CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON answers
    BEGIN UPDATE sizes SET size = size + new.size WHERE ladder = new.ladder; END;
CREATE TRIGGER IF NOT EXISTS changed AFTER UPDATE ON answers
    BEGIN UPDATE sizes SET size = size + new.size - old.size WHERE ladder = new.ladder; END;
CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON answers
    BEGIN UPDATE sizes SET size = size - old.size WHERE ladder = old.ladder; END;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_PUT = """
INSERT INTO answers VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (key) DO UPDATE
SET (stored_at, size, rungs, lowest, answer) =
    (excluded.stored_at, excluded.size, excluded.rungs, excluded.lowest, excluded.answer)
WHERE instr(?, ',' || lowest || ',') = 0
"""
_PAGE_TIMES = """
SELECT min(stored_at), max(stored_at) FROM
    (SELECT stored_at FROM answers WHERE ladder = ? AND stored_at > ? ORDER BY stored_at LIMIT ?)
"""
_PAGE = """
SELECT key, answer, rungs, stored_at FROM answers
WHERE ladder = ?1 AND stored_at BETWEEN ?2 AND ?3 AND substr(key, 1, length(?4)) = ?4 ORDER BY stored_at
"""


def default_path() -> Path:
    return cache_folder() / "answers.db"


def _code_of(error: BaseException) -> int:
    """SQLite's primary result code, or 0 for an error that is not SQLite's."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


class SqliteStore:
    def __init__(self, path: Path, ladder: str) -> None:
        self._path, self._ladder = path, ladder
        self._thread = ThreadPoolExecutor(1, "ladder-cache")
        self._db: sqlite3.Connection | None = None
        self._inode: int | None = None

    async def get(self, key: bytes) -> Entry | None:
        query = "SELECT answer, rungs, stored_at FROM answers WHERE key = ?"
        match await self._run(lambda db: db.execute(query, (key,)).fetchone()):
            case (bytes(answer), str(rungs), float(stored_at)):  # damage can change a column's type
                return Entry(answer, rungs.split(","), stored_at)
        return None

    async def page(self, prefix: bytes, after: float, count: int) -> Page:
        return await self._run(lambda db: self._page(db, prefix, after, count))

    async def put(self, writes: list[Write], expired_before: float, max_bytes: int) -> None:
        await self._run(lambda db: self._put(db, writes, expired_before, max_bytes))

    async def close(self) -> None:
        with suppress(RuntimeError):  # closed already
            await asyncio.wrap_future(self._thread.submit(self._disconnect))
        self._thread.shutdown(wait=False)

    async def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            return await asyncio.wrap_future(self._thread.submit(self._guarded, work))
        except RuntimeError:
            raise CacheError("the cache is closed") from None

    def _guarded(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            return work(self._connection())
        except (sqlite3.Error, OSError, ValueError) as error:
            self._disconnect()
            code = _code_of(error)
            if code == sqlite3.SQLITE_NOTADB:
                raise self._foreign() from None
            if code == sqlite3.SQLITE_CORRUPT:
                self._set_aside()
            raise CacheError(f"{self._path}: {getattr(error, 'strerror', None) or error}") from None

    def _page(self, db: sqlite3.Connection, prefix: bytes, after: float, count: int) -> Page:
        times = db.execute(_PAGE_TIMES, (self._ladder, after, count)).fetchone()
        if not all(isinstance(time, float) for time in times):
            return Page([], [])
        page = Page([], list(times))
        for row in db.execute(_PAGE, (self._ladder, *times, prefix)):
            match row:
                case (bytes(key), bytes(answer), str(rungs), float(stored_at)):
                    page.entries.append((key, Entry(answer, rungs.split(","), stored_at)))
        return page

    def _put(self, db: sqlite3.Connection, writes: list[Write], expired_before: float, max_bytes: int) -> None:
        ladder = self._ladder
        rows = [self._row(write) for write in writes]
        with db:
            db.execute("BEGIN IMMEDIATE")
            db.execute("INSERT OR IGNORE INTO sizes VALUES (?, 0)", (ladder,))
            db.execute("DELETE FROM answers WHERE ladder = ? AND stored_at < ?", (ladder, expired_before))
            db.executemany(_PUT, rows)
            excess = db.execute("SELECT size FROM sizes WHERE ladder = ?", (ladder,)).fetchone()[0] - max_bytes
            evicted = []
            with closing(
                db.execute("SELECT rowid, size FROM answers WHERE ladder = ? ORDER BY stored_at", (ladder,))
            ) as oldest:
                while excess > 0 and (row := oldest.fetchone()):
                    evicted.append(row[:1])
                    excess -= row[1]
            db.executemany("DELETE FROM answers WHERE rowid = ?", evicted)

    def _row(self, write: Write) -> tuple[object, ...]:
        entry = write.entry
        size, rungs, better = len(entry.answer) + ENTRY_OVERHEAD_BYTES, entry.rungs, name_list(write.yields_to)
        return write.key, self._ladder, entry.stored_at, size, ",".join(rungs), rungs[-1], entry.answer, better

    def _connection(self) -> sqlite3.Connection:
        if self._db is None or self._inode != self._current_inode():  # deleted or replaced meanwhile
            self._disconnect()
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Never open it if it exists: closing that descriptor would drop this process's other locks on it.
            with suppress(FileExistsError):
                os.close(os.open(self._path, os.O_CREAT | os.O_EXCL, 0o600))
            self._inode = self._current_inode()
            self._db = sqlite3.connect(self._path, timeout=_BUSY_SECONDS, isolation_level=None)
            self._prepare(self._db)
        return self._db

    def _prepare(self, db: sqlite3.Connection) -> None:
        marks = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        application, version, objects = db.execute(marks).fetchone()
        if objects and (application, version) != (APPLICATION_ID, FORMAT_VERSION):
            self._disconnect()
            later = f"{self._path} is in format {version}, from a later release; upgrade, or choose another `path`"
            raise CacheError(later) if application == APPLICATION_ID else self._foreign()
        if self._path.stat().st_mode & 0o077:
            for suffix in _FILES:
                with suppress(FileNotFoundError):
                    os.chmod(f"{self._path}{suffix}", 0o600)
        # When two processes switch a new file to WAL at once, SQLite fails one of them without its usual wait.
        patiently = Retrying(
            retry=retry_if_exception(lambda error: _code_of(error) == sqlite3.SQLITE_BUSY),
            stop=stop_after_delay(_BUSY_SECONDS),
            wait=wait_random(0.001, 0.02),
            reraise=True,
        )
        patiently(db.executescript, _SETTINGS)
        if not objects:
            db.executescript(_SCHEMA)

    def _foreign(self) -> CacheError:
        return CacheError(f"{self._path} is not a cache file, and is left alone; delete it, or choose another `path`")

    def _set_aside(self) -> None:
        """Keep a damaged file for whoever wants it, and start a new one."""
        if self._inode == self._current_inode():
            for suffix in _FILES:
                with suppress(OSError):
                    os.replace(f"{self._path}{suffix}", f"{self._path}.damaged{suffix}")

    def _current_inode(self) -> int | None:
        try:
            return self._path.stat().st_ino
        except OSError:
            return None

    def _disconnect(self) -> None:
        db, self._db = self._db, None
        if db is not None:
            with suppress(sqlite3.Error):
                db.close()
