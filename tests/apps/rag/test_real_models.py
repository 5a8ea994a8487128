"""The commands as a user runs them, on the default models and our engine."""

import json
import re
import subprocess
import sys

import httpx
import pytest

from everyflop.apps.rag.settings import EMBEDDING_MODEL
from everyflop.core.errors import ModelError
from tests.apps.rag import samples

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

RAG = [sys.executable, "-m", "everyflop", "rag"]
WARRANTY = "The warranty on the Kestrel pump lasts 30 months from the date of delivery."


@pytest.fixture(scope="module")
def indexed(tmp_path_factory):
    docs = tmp_path_factory.mktemp("docs")
    leave = samples.word("Leave", "Employees get 27 days of paid leave each year.")
    files = {
        "manual.pdf": samples.pdf("The Kestrel pump moves water for greenhouses.", f"Keep the receipt. {WARRANTY}"),
        "leave.docx": samples.saved(leave.save),
        "backups.md": b"# Backups\n\nBackups run every night.\nThey are stored in the Oslo data centre.\n",
        "canteen.txt": "The canteen’s soup costs €4.\r\n".encode("utf-16"),
        "parking.html": b"<h1>Parking</h1>\n<p>Visitors park on level 3 of the north garage.</p>",
        "scan.pdf": samples.pdf(None),
    }
    for name, data in files.items():
        (docs / name).write_bytes(data)
    store = tmp_path_factory.mktemp("store")
    done = subprocess.run([*RAG, "index", docs, "--store", store], capture_output=True, text=True)
    assert "5 indexed" in done.stdout, done.stderr
    assert f"Skipped {docs / 'scan.pdf'}: scanned" in done.stderr
    return docs, store


def test_ask_answers_with_the_right_citation(indexed):
    docs, store = indexed
    question = "How long does the warranty on the Kestrel pump last?"
    reply = json.loads(subprocess.check_output([*RAG, "ask", question, "--store", store, "--json"]))
    (citation,) = reply["citations"]
    assert "30 months" in reply["answer"]
    assert not reply["abstained"]
    assert (citation["source"], citation["page"]) == (str(docs / "manual.pdf"), 2)
    assert citation["quote"].split() == WARRANTY.split()


def test_serve_cites_each_kind_of_file_and_refuses_what_none_says(indexed):
    docs, store = indexed
    with subprocess.Popen(
        [*RAG, "serve", "--store", store, "--port", "0"], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            url = re.search(r"http://\S+", server.stdout.readline())[0]

            def ask(question):
                return httpx.post(f"{url}/v1/ask", json={"question": question}, timeout=600, trust_env=False).json()

            for question, fact, name, line in [
                ("How many days of paid leave do employees get?", "27", "leave.docx", 2),
                ("Where are backups stored?", "Oslo", "backups.md", 4),
                ("How much does the soup cost?", "€4", "canteen.txt", 1),
                ("Where do visitors park?", "level 3", "parking.html", 2),
            ]:
                reply = ask(question)
                assert fact in (reply["answer"] or ""), reply
                assert [(cited["source"], cited["line"]) for cited in reply["citations"]] == [(str(docs / name), line)]
            refused = ask("Who designed the Kestrel pump?")
            assert (refused["abstained"], refused["answer"], refused["citations"]) == (True, None, [])
        finally:
            server.terminate()


def test_batching_changes_no_vector_and_a_model_without_a_readers_head_is_refused():
    from everyflop.apps.rag.encoders import Embedder, Reader

    embedder = Embedder(EMBEDDING_MODEL, "cpu")
    texts = ["word " * 41, "Short.", "other " * 40]
    for text, together in zip(texts, embedder(texts, queries=False), strict=True):
        assert together == pytest.approx(embedder([text], queries=False)[0], abs=1e-5)
    with pytest.raises(ModelError, match="cannot serve as the reader"):
        Reader(EMBEDDING_MODEL, "cpu")([("Who?", "Ada.")])
