"""Keeps every model output on disk, so that a run resumes, and other thresholds cost few new calls."""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from everyflop.core.errors import InputError

FORMAT_VERSION = 1


class Recorder:
    def __init__(self, path: Path) -> None:
        try:
            self._db = sqlite3.connect(path, timeout=60)
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version not in (0, FORMAT_VERSION):
                raise InputError(f"{path} has format {version}, and this release reads format {FORMAT_VERSION}.")
            self._db.execute("CREATE TABLE IF NOT EXISTS outputs (key TEXT PRIMARY KEY, output TEXT NOT NULL)")
            self._db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        except sqlite3.DatabaseError as error:
            raise InputError(f"Cannot use {path}: {error}. Delete it to start again.") from error

    def close(self) -> None:
        self._db.close()

    def recall(self, model: object, inputs: Sequence[Any], compute: Callable[[list[Any]], Sequence[Any]]) -> list[Any]:
        """Outputs for `inputs`, as JSON gives them back. `model` holds all else that they depend on."""
        keys = [hashlib.sha256(json.dumps([model, item]).encode()).hexdigest() for item in inputs]
        missing = {key: item for key, item in zip(keys, inputs, strict=True) if self._find(key) is None}
        if missing:
            outputs = map(json.dumps, compute(list(missing.values())))
            with self._db:
                self._db.executemany("INSERT OR REPLACE INTO outputs VALUES (?, ?)", zip(missing, outputs, strict=True))
        return [json.loads(self._find(key)[0]) for key in keys]

    def _find(self, key: str) -> Any:
        return self._db.execute("SELECT output FROM outputs WHERE key = ?", (key,)).fetchone()
