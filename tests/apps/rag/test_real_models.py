"""The commands as a user runs them, on the default models."""

import json
import re
import subprocess
import sys

import httpx
import pytest

from everyflop.apps.rag.endpoints import RemoteEmbedder, RemoteReranker
from everyflop.apps.rag.indexing import index_paths
from everyflop.apps.rag.opening import open_for_indexing, open_pipeline
from everyflop.apps.rag.settings import EMBEDDING_MODEL, RERANK_MODEL, Settings
from everyflop.core.errors import ModelError
from tests.apps.rag import samples
from tests.apps.rag.stand_ins import embeddings_reply, endpoint, share_found
from tests.server.running import running_server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

RAG = [sys.executable, "-m", "everyflop", "rag"]
WARRANTY = "The warranty on the Kestrel pump lasts 30 months from the date of delivery."
BAKING = "Croissants are baked at 190 degrees for 18 minutes."
PEOPLE = "Anna Berg is the head baker. Her phone number is 555-0141. Maria Lopez does the accounts."
LEAVE = "Alle Mitarbeiter haben 28 Tage Urlaub im Jahr. Resturlaub verfällt am 31. März."


def index(folder, files, *options):
    (folder / "docs").mkdir()
    for name, data in files.items():
        (folder / "docs" / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    command = [*RAG, "index", folder / "docs", "--store", folder / "store", *options]
    return subprocess.run(command, capture_output=True, text=True, check=True)


def test_serve_cites_each_kind_of_file_and_refuses_what_none_says(tmp_path):
    files = {
        "manual.pdf": samples.pdf("The Kestrel pump moves water.", f"Keep the receipt. {WARRANTY}", None),
        "leave.docx": samples.saved(samples.word("Leave", "Employees get 27 days of paid leave each year.").save),
        "bakery.md": f"{BAKING} Pretzels are sold on Fridays.\n\n# People\n\n{PEOPLE}\n",
        "canteen.txt": "The canteen’s soup costs €4.\r\n".encode("utf-16"),
        "parking.html": "<h1>Parking</h1>\n<p>Visitors park on level 3 of the north garage.</p>",
        "urlaub.txt": LEAVE,
        "scan.pdf": samples.pdf(None),
    }
    done = index(tmp_path, files)
    assert "6 indexed" in done.stdout
    assert re.search(r"scan\.pdf: scanned.*\n.*manual\.pdf that are only pictures.*: 3", done.stderr)
    command = [*RAG, "serve", "--store", tmp_path / "store", "--port", "0", "--no-generate"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://\S+", server.stdout.readline())[0]

            def ask(question, *history):
                body = {"question": question, "history": history}
                return httpx.post(f"{url}/v1/ask", json=body, timeout=600, trust_env=False).json()

            for question, fact, name, page, line in [
                ("How long does the warranty on the Kestrel pump last?", "30 months", "manual.pdf", 2, None),
                ("How many days of paid leave do employees get?", "27", "leave.docx", None, 2),
                ("How much does the soup cost?", "€4", "canteen.txt", None, 1),
                ("Where do visitors park?", "level 3", "parking.html", None, 2),
                ("Wann verfällt der Resturlaub?", "31. März", "urlaub.txt", None, 1),
            ]:
                reply = ask(question)
                assert fact in (reply["answer"] or ""), reply
                places = [(cited["source"], cited["page"], cited["line"]) for cited in reply["citations"]]
                assert places == [(str(tmp_path / "docs" / name), page, line)]
            for question in (
                "How long are baguettes baked?",
                "How long are pretzels baked?",
                "Wann verfällt der Bonus?",
            ):
                assert ask(question)["abstained"], question
            phone = "What is her phone number?"
            assert "555-0141" in ask(phone, ask("Who is the head baker?"))["answer"]
            assert ask(phone, ask("Who does the accounts?"))["abstained"]
        finally:
            server.terminate()


def test_conversation_on_remote_endpoints_keeps_only_the_claims_that_its_quotes_support(tmp_path):
    drafts = {
        "How long do customers get their money back?": "Customers get their money back for 14 days.",
        "What is the alarm code?": "The alarm code is 4471.",
        "How long are baguettes baked?": "Baguettes are baked for 18 minutes.",
        "How long are pretzels baked?": BAKING,
        "Who is the head baker?": "The head baker is Anna Berg. The head baker was trained in Paris.",
    }

    def respond(path, body):
        if path == "/v1/embeddings":
            return embeddings_reply(body)
        if path == "/v1/rerank":
            scores = [0.01 + 0.98 * share_found(body["query"], text) for text in body["documents"]]
            return 200, {"results": [{"index": at, "relevance_score": score} for at, score in enumerate(scores)]}
        draft = next(draft for question, draft in drafts.items() if question in body["messages"][-1]["content"])
        return 200, {"choices": [{"message": {"content": f"<think>Let me see.</think> {draft}"}}]}

    refunds = "Customers are refunded for 14 days after they buy goods. Switch off the alarm with your code."
    with endpoint(respond) as (url, seen):
        embedding = ["--embedding-base-url", url, "--embedding-api-key", "e", "--embedding-model", "m"]
        index(tmp_path, {"a.md": f"{BAKING}\n\n# Shop\n\n{refunds}\n\n# People\n\n{PEOPLE}"}, *embedding)
        command = [*RAG, "ask", "--json", "--store", tmp_path / "store", *embedding]
        command += ["--rerank-base-url", url, "--rerank-api-key", "r", "--rerank-model", "m"]
        command += ["--base-url", url, "--api-key", "g", "--model", "m"]
        output = subprocess.check_output(command, input="\n".join(drafts), text=True)
    answers = [json.loads(line)["answer"] for line in output.splitlines()]
    assert answers == [next(iter(drafts.values())), None, None, None, "The head baker is Anna Berg."]
    keys = {(path, headers["Authorization"][-1]) for path, _, headers in seen}
    assert keys == {("/v1/embeddings", "e"), ("/v1/rerank", "r"), ("/v1/chat/completions", "g")}


def test_everyflop_serve_embeds_and_reranks_as_the_local_models_do(tmp_path):
    from everyflop.apps.rag.encoders import Embedder, Reranker

    question, long = "How long does the warranty on the Kestrel pump last?", f"{BAKING} " * 60
    with running_server(EMBEDDING_MODEL) as embedding, running_server(RERANK_MODEL) as reranking:
        texts = [WARRANTY, PEOPLE]
        vectors = RemoteEmbedder(embedding.url, None, None, 120, 0)([*texts, long], queries=False)
        assert vectors[:2] == pytest.approx(Embedder(EMBEDDING_MODEL, "cpu")(texts, queries=False), abs=1e-4)
        pairs = [(question, text) for text in (*texts, long)]
        scores = RemoteReranker(reranking.url, None, None, 120, 0)(pairs)
        assert scores == pytest.approx(Reranker(RERANK_MODEL, "cpu")(pairs), abs=1e-3)

        settings = Settings(embedding_base_url=embedding.url, rerank_base_url=reranking.url, device="cpu")
        (tmp_path / "a.md").write_text(f"# Pump\n\n{WARRANTY}\n\n# Baking\n\n{BAKING}")
        with open_for_indexing(tmp_path / "store", settings) as opened:
            index_paths([tmp_path / "a.md"], *opened)
        with open_pipeline(tmp_path / "store", settings) as pipeline:
            assert "30 months" in pipeline.ask(question).answer
            assert pipeline.ask("How long are baguettes baked?").abstained


def test_batching_changes_no_vector_and_a_model_without_a_readers_head_is_refused():
    from everyflop.apps.rag.encoders import Embedder, Reader

    embedder = Embedder(EMBEDDING_MODEL, "cpu")
    texts = ["word " * 41, "Short.", "other " * 40]
    for text, together in zip(texts, embedder(texts, queries=False), strict=True):
        assert together == pytest.approx(embedder([text], queries=False)[0], abs=1e-5)
    with pytest.raises(ModelError, match="cannot serve as the reader"):
        Reader(EMBEDDING_MODEL, "cpu")([("Who?", "Ada.")])
