"""Brings a store into step with files on disk."""

import hashlib
import os
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from everyflop.apps.rag.documents.chunking import chunk
from everyflop.apps.rag.documents.reading import MAX_FILE_BYTES, READERS, read_document
from everyflop.apps.rag.documents.unreadable import UnreadableError
from everyflop.apps.rag.models import Embedders
from everyflop.apps.rag.records import ENGLISH, Section
from everyflop.apps.rag.store import Store
from everyflop.apps.rag.text.markup import titled_text
from everyflop.apps.rag.tracing import stage
from everyflop.core.errors import InputError
from everyflop.support.progress import progress_bar, track

_EMBEDDING_BATCH = 64


@dataclass
class IndexReport:
    indexed: int = 0
    unchanged: int = 0
    removed: int = 0
    other_kinds: int = 0
    skipped: dict[str, str] = field(default_factory=dict)
    # Those of `skipped` that the store held, and holds no more.
    lost: list[str] = field(default_factory=list)
    scanned_pages: dict[str, list[int]] = field(default_factory=dict)


def check_paths(paths: Sequence[Path], store_folder: Path) -> None:
    """A path that is gone is a typing error, unless the store holds documents from it."""
    for path in paths:
        if not path.exists() and not _was_indexed(path.resolve(), store_folder):
            raise InputError(f"{path} does not exist.")


def _was_indexed(root: Path, store_folder: Path) -> bool:
    if not Store.exists(store_folder):
        return False
    with Store(store_folder) as store:
        return any(Path(source).is_relative_to(root) for source in store.digests())


def index_paths(paths: Sequence[Path], store: Store, embedders: Embedders) -> IndexReport:
    """Documents that came from outside `paths` are left as they are."""
    roots = [path.resolve() for path in paths]
    report = IndexReport()
    files = sorted({file for root in roots for file in _find_files(root, report)})
    known = store.digests()
    for source in known:
        if any(map(Path(source).is_relative_to, roots)) and _is_gone(source):
            store.remove(source)
            report.removed += 1
    for path in track(files, "Indexing"):
        source = printable_name(path)
        try:
            if source != str(path):
                raise UnreadableError("its name is not valid UTF-8")
            data = _read(path)
            digest = hashlib.sha256(data).hexdigest()
            if known.get(source) == digest:
                report.unchanged += 1
                continue
            with stage("parse", bytes=len(data)):
                sections, scanned_pages = read_document(path.name, data)
        except UnreadableError as error:
            report.skipped[source] = str(error)
            if source in known:
                store.remove(source)  # Its old text can no longer be quoted from the file.
                report.lost.append(source)
        except OSError as error:
            report.skipped[source] = error.strerror or str(error)
        else:
            index_document(store, source, digest, sections, embedders)
            report.indexed += 1
            if scanned_pages:
                report.scanned_pages[source] = scanned_pages
    for source in _left_behind(store.digests(), roots):
        store.remove(source)
        report.removed += 1
    return report


def _left_behind(digests: dict[str, str], roots: Sequence[Path]) -> list[str]:
    """The documents of a folder that has moved to one of `roots`, which a file with the same content gives away.

    Any other file that is gone may be on a drive that is not mounted just now.
    """
    contents = {source: digest.rpartition(" ")[2] for source, digest in digests.items()}
    gone = [source for source in digests if _is_gone(source)]
    arrived = {
        content: Path(source).relative_to(root).parts
        for source, content in contents.items()
        for root in roots
        if Path(source).is_relative_to(root)
    }
    moved = {source: arrived[contents[source]] for source in gone if contents[source] in arrived}
    folders = {
        Path(source).parents[len(parts) - 1]
        for source, parts in moved.items()
        if parts and Path(source).parts[-len(parts) :] == parts
    }
    return [source for source in gone if source in moved or any(map(Path(source).is_relative_to, folders))]


def index_document(store: Store, source: str, digest: str, sections: Sequence[Section], embedders: Embedders) -> None:
    chunks = [piece for section in sections for piece in chunk(section)]
    other = {row for row, piece in enumerate(chunks) if embedders.multilingual and piece.language != ENGLISH}
    main = [row for row in range(len(chunks)) if row not in other]
    vectors: dict[int, np.ndarray] = {}
    is_long = len(chunks) > _EMBEDDING_BATCH
    with stage("embed", chunks=len(chunks)), progress_bar("  passages", len(chunks), is_long) as advance:
        for embed, rows in ((embedders.main, main), (embedders.multilingual or embedders.main, sorted(other))):
            for start in range(0, len(rows), _EMBEDDING_BATCH):
                batch = rows[start : start + _EMBEDDING_BATCH]
                found = embed([titled_text(chunks[row]) or chunks[row].text for row in batch], queries=False)
                vectors.update(zip(batch, found, strict=True))
                advance(len(batch))
    with stage("store", chunks=len(chunks)):
        store.put(source, digest, chunks, np.stack([vectors[row] for row in range(len(chunks))]), other)


def printable_name(path: Path | str) -> str:
    return os.fsencode(path).decode(errors="replace")


def _read(path: Path) -> bytes:
    if not stat.S_ISREG(path.stat().st_mode):
        raise UnreadableError("not a regular file")
    with path.open("rb") as file:
        return file.read(min(path.stat().st_size, MAX_FILE_BYTES) + 1)


def _is_gone(source: str) -> bool:
    """A file in a folder that cannot be read just now is not gone."""
    try:
        return not stat.S_ISREG(os.stat(source).st_mode)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)


def _find_files(root: Path, report: IndexReport) -> Iterator[Path]:
    def note(error: OSError) -> None:
        report.skipped[printable_name(error.filename)] = error.strerror or str(error)

    if root.is_dir():
        for folder, folders, names in os.walk(root, onerror=note):
            folders[:] = [name for name in folders if not name.startswith(".")]
            # "~$" marks the lock file that Word keeps beside an open document.
            for path in (Path(folder, name) for name in names if not name.startswith((".", "~$"))):
                if path.suffix.lower() in READERS:
                    yield path
                else:
                    report.other_kinds += 1
    elif root.exists():
        if root.suffix.lower() in READERS:
            yield root
        else:
            report.skipped[printable_name(root)] = f"its name ends in none of {', '.join(READERS)}"
