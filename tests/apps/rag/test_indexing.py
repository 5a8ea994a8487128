import gzip
import os
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from everyflop.apps.rag import store as store_module
from everyflop.apps.rag.indexing import check_paths, index_paths
from everyflop.apps.rag.models import Embedders
from everyflop.apps.rag.pipeline import Pipeline
from everyflop.apps.rag.records import Section
from everyflop.apps.rag.retrieval import fuse, search
from everyflop.apps.rag.settings import Settings
from everyflop.apps.rag.store import Store
from everyflop.core.errors import EveryflopError, InputError
from tests.apps.rag.stand_ins import EMBEDDERS, embed, embeddings_reply, endpoint, models


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "store", "stand-in", create=True) as opened:
        yield opened


@pytest.fixture
def docs(tmp_path):
    folder = tmp_path / "docs"
    folder.mkdir()
    for animal in ("ant", "bee", "cat"):
        (folder / f"{animal}.txt").write_text(f"The {animal} sleeps.")
    return folder


def texts(store):
    with store.snapshot():
        return sorted(store.passage(found).text for found in store.search_vectors(embed(["any"])[0], 99))


def test_only_changes_are_redone_and_deleted_files_leave(store, docs):
    index_paths([docs], store, EMBEDDERS)
    (docs / "ant.txt").unlink()
    before = (docs / "bee.txt").stat()
    (docs / "bee.txt").write_text("The bee dances.")
    os.utime(docs / "bee.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    embedded = []
    report = index_paths([docs], store, Embedders(lambda batch, queries: embedded.extend(batch) or embed(batch)))
    assert (report.indexed, report.unchanged, report.removed) == (1, 1, 1)
    assert embedded == ["bee\nThe bee dances."]
    assert texts(store) == ["The bee dances.", "The cat sleeps."]
    assert [store.passage(found).text for found in store.search_words("sleeping ant", 9)] == ["The cat sleeps."]


def test_other_folders_stay_and_a_deleted_folder_can_be_named(store, docs):
    sibling = docs.with_name("docs2")
    sibling.mkdir()
    (sibling / "dog.md").write_text("The dog barks.")
    index_paths([docs, sibling], store, EMBEDDERS)
    (sibling / "dog.md").unlink()
    sibling.rmdir()
    assert index_paths([docs], store, EMBEDDERS).removed == 0
    check_paths([sibling], store.folder)
    assert index_paths([sibling], store, EMBEDDERS).removed == 1
    with pytest.raises(InputError, match="does not exist"):
        check_paths([sibling], store.folder)


def test_moved_folder_leaves_nothing_to_be_cited_from_its_old_place(store, docs):
    index_paths([docs], store, EMBEDDERS)
    (docs / "ant.txt").write_text("The ant wakes.")
    index_paths([docs.rename(docs.with_name("moved"))], store, EMBEDDERS)
    assert texts(store) == ["The ant wakes.", "The bee sleeps.", "The cat sleeps."]


def test_other_languages_have_vectors_of_their_own(store, docs):
    (docs / "hund.txt").write_text("Dort schläft der Hund.")
    embedders = Embedders(embed, lambda batch, queries: embed(["dog"] * len(batch)))
    index_paths([docs], store, embedders)
    assert len(texts(store)) == 3
    assert search(store, embedders, "¿Dónde está el perro?", 1)[0].text == "Dort schläft der Hund."


def test_store_of_version_1_opens_whole_and_is_read_again_at_the_next_index(tmp_path):
    """The release that had this format wrote the file, with the stand-in embedder."""
    packed = Path(__file__).with_name("store_version_1.sqlite.gz")
    (tmp_path / "store.sqlite").write_bytes(gzip.decompress(packed.read_bytes()))
    everything = "SELECT source, heading, text, page, lines, vector FROM chunks JOIN vectors USING (id)"
    with closing(sqlite3.connect(tmp_path / "store.sqlite")) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (1,)
        before, digests = (database.execute(query).fetchall() for query in (everything, "SELECT * FROM documents"))
    weight, origin, price = (
        "How much does the pump weigh?",
        "Where was the valve built?",
        "What is Team's yearly price?",
    )
    for _ in ("migrated", "opened again"):
        with Store(tmp_path, "stand-in") as store:
            ask = Pipeline(store, models({weight: "14.5 kilograms", origin: "Turin", price: "29"}), Settings()).ask
            assert [(answer.answer, answer.citations[0].place) for answer in map(ask, (weight, origin))] == [
                ("14.5 kilograms", "/srv/handbook/pump.md, line 4"),
                ("Turin", "/srv/handbook/valve.pdf, page 2"),
            ]
            assert ask(price).abstained  # Version 1 kept a table as text.
            assert all(store.digests()[source] != digest for source, digest in digests)
    with closing(sqlite3.connect(tmp_path / "store.sqlite")) as database:
        assert database.execute(everything).fetchall() == before


def test_bad_files_are_named_and_the_rest_are_indexed(store, docs):
    (docs / "broken.pdf").write_bytes(b"not a PDF")
    (docs / "dangling.md").symlink_to("nowhere")
    os.mkfifo(docs / "pipe.txt")
    (docs / os.fsdecode(b"caf\xe9.txt")).write_text("Text.")
    for ignored in ("photo.png", "~$draft.docx", ".hidden.txt"):
        (docs / ignored).write_text("Text.")
    report = index_paths([docs], store, EMBEDDERS)
    assert (report.indexed, report.other_kinds) == (3, 1)
    assert {os.path.basename(name): reason.split()[0] for name, reason in report.skipped.items()} == {
        "broken.pdf": "corrupt",
        "dangling.md": "No",
        "pipe.txt": "not",
        "caf\ufffd.txt": "its",
    }


@pytest.mark.slow
def test_killed_indexer_keeps_what_it_finished_and_resumes(tmp_path, docs):
    reached, killed = threading.Event(), threading.Event()

    def respond(path, body):
        if body["input"] == ["cat\nThe cat sleeps."]:
            reached.set()
            killed.wait(120)
        return embeddings_reply(body)

    with endpoint(respond) as (url, _):
        command = [sys.executable, "-m", "everyflop", "rag", "index", docs, "--store", tmp_path / "kept"]
        command += ["--embedding-base-url", url, "--embedding-model", "stand-in"]
        with subprocess.Popen(command) as indexer:
            was_reached = reached.wait(120)
            indexer.kill()
        killed.set()
        assert was_reached
        with Store(tmp_path / "kept") as kept:
            assert texts(kept) == ["The ant sleeps.", "The bee sleeps."]
        assert "1 indexed, 2 unchanged" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_failed_replacement_leaves_the_old_document(store):
    store.put("a", "1", [Section("Old.")], embed(["Old."]))
    with pytest.raises(ValueError, match="shorter"):
        store.put("a", "2", [Section("New."), Section("More.")], embed(["New."]))
    assert (texts(store), store.digests()) == (["Old."], {"a": "1"})


def test_reader_sees_another_connections_changes(store, docs):
    with Store(store.folder) as reader:
        assert texts(reader) == []
        index_paths([docs], store, EMBEDDERS)
        assert search(reader, EMBEDDERS, "Does the bee sleep?", 1)[0].text == "The bee sleeps."


def test_mismatches_are_refused(store, tmp_path):
    store.put("a", "1", [Section("Text.")], embed(["Text."]))
    with pytest.raises(InputError, match="embedded with stand-in, not other"):
        Store(store.folder, "other")
    with pytest.raises(InputError, match="vectors of 64 numbers"):
        store.search_vectors(np.ones(8), 1)
    with pytest.raises(InputError, match="vectors of 64 numbers"):
        store.put("b", "1", [Section("Text.")], np.ones((1, 8)))
    with closing(sqlite3.connect(store.folder / "store.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(InputError, match="format 99"):
        Store(store.folder)
    with pytest.raises(InputError, match="no store"):
        Store(tmp_path / "absent")
    (tmp_path / "store.sqlite").write_bytes(b"not a database" * 99)
    with pytest.raises(EveryflopError, match="not a database"):
        Store(tmp_path)


def test_vector_search_matches_numpy(store):
    vectors = np.random.default_rng(0).standard_normal((300, 64))
    vectors = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float16).astype(np.float32)
    store.put("a", "1", [Section(str(row)) for row in range(300)], vectors)
    found = [int(store.passage(each).text) for each in store.search_vectors(vectors[7], 5)]
    assert found == np.argsort(-vectors @ vectors[7])[:5].tolist()


@pytest.mark.parametrize("query", ['bee" OR "', "NEAR(bee", "text:bee*", "-bee NOT", "'; DROP TABLE chunks; -- bee"])
def test_search_syntax_in_a_question_is_only_words(store, docs, query):
    index_paths([docs], store, EMBEDDERS)
    assert [store.passage(found).text for found in store.search_words(query, 9)] == ["The bee sleeps."]


def test_commonest_words_are_dropped_first(store, docs, monkeypatch):
    index_paths([docs], store, EMBEDDERS)
    assert len(store.search_words("sleeps bee", 9)) == 3
    monkeypatch.setattr(store_module, "_MAX_POSTINGS", 2)
    assert [store.passage(found).text for found in store.search_words("sleeps bee", 9)] == ["The bee sleeps."]


def test_fusion_prefers_what_both_searches_find():
    assert fuse([1, 2, 3], [4, 5, 3, 2]) == [2, 3, 1, 4, 5]


@pytest.mark.slow
def test_indexed_file_that_turns_unreadable_fails_the_command(tmp_path, docs):
    with endpoint(lambda path, body: embeddings_reply(body)) as (url, _):
        command = [sys.executable, "-m", "everyflop", "rag", "index", docs, "--store", tmp_path / "kept"]
        command += ["--embedding-base-url", url, "--embedding-model", "stand-in"]
        (docs / "never.pdf").write_text("No PDF.")
        (docs / "rota.txt").write_text("Ada opens on Monday.")
        subprocess.run(command, check=True)
        (docs / "rota.txt").write_text("")
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert f"have left it: {docs / 'rota.txt'}. " in done.stderr
