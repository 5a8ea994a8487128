import math
import threading

import numpy as np
import pytest

from everyflop.apps.rag.endpoints import EndpointError, RemoteEmbedder, RemoteGenerator, RemoteReranker
from everyflop.apps.rag.models import open_embedders
from everyflop.apps.rag.settings import Settings
from everyflop.core.errors import InputError
from tests.apps.rag.stand_ins import embed, embeddings_reply, endpoint
from tests.server.running import running_server
from tests.server.scripted_engine import say
from tests.tiny import save_tiny_tokenizer

CHATS = [[{"role": "user", "content": "Hello"}]]
COMPLETION = {"choices": [{"message": {"content": "<think>Hm.</think> Hi."}}]}


def client(kind, url, model="m", timeout_s=60, retries=2):
    return kind(url, model, "key", timeout_s, retries)


@pytest.mark.slow
def test_generates_on_our_own_server_and_finds_its_model(tmp_path):
    save_tiny_tokenizer(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    with running_server(tmp_path, scripted=True) as server:
        chats = [[{"role": "user", "content": f"FAST {say(text)}"}] for text in ("One.", "Two.")]
        assert client(RemoteGenerator, server.url, model=None)(chats, 20) == ["One.", "Two."]


def test_passing_failures_are_retried():
    replies = iter([(503, {}), (429, {}), (200, COMPLETION)])
    with endpoint(lambda path, body: next(replies)) as (url, seen):
        assert client(RemoteGenerator, url)(CHATS, 9) == ["Hi."]
    assert [(path, headers["Authorization"]) for path, _, headers in seen] == [
        ("/v1/chat/completions", "Bearer key")
    ] * 3


@pytest.mark.parametrize(
    ("status", "reply", "tries", "message"),
    [(503, "busy", 3, "503.*busy"), (401, "bad key", 1, "401.*bad key"), (200, {"choices": []}, 1, "cannot be used")],
)
def test_lasting_failure_names_its_cause(status, reply, tries, message):
    with endpoint(lambda path, body: (status, reply)) as (url, seen), pytest.raises(EndpointError, match=message):
        client(RemoteGenerator, url)(CHATS, 9)
    assert len(seen) == tries


@pytest.mark.slow
def test_silent_endpoint_times_out():
    released = threading.Event()
    with endpoint(lambda path, body: (released.wait(60) and 200, COMPLETION)) as (url, _):
        with pytest.raises(EndpointError, match="2 tries: it timed out"):
            client(RemoteGenerator, url, timeout_s=0.05, retries=1)(CHATS, 9)
        released.set()


@pytest.mark.parametrize("is_nim", [False, True])
def test_embeddings_come_in_order_from_either_dialect(is_nim):
    def respond(path, body):
        return embeddings_reply(body) if ("input_type" in body) == is_nim else (400, "'input_type' is wrong")

    with endpoint(respond) as (url, seen):
        embedder = client(RemoteEmbedder, url)
        np.testing.assert_allclose(embedder(["ant", "bee"], queries=False), embed(["ant", "bee"]), rtol=1e-5)
        embedder(["cat"], queries=True)
    assert [body.get("input_type") for _, body, _ in seen] == ([None, "passage", "query"] if is_nim else [None, None])


def test_reranking_gives_logits_from_either_dialect():
    pairs = [("q", "a"), ("q", "b")]
    results = [{"index": 1, "relevance_score": 1 / (1 + math.exp(-2))}, {"index": 0, "relevance_score": 0.5}]
    with endpoint(lambda path, body: (200, {"results": results})) as (url, seen):
        assert client(RemoteReranker, url)(pairs) == pytest.approx([0, 2], abs=1e-5)
    assert seen[0][:2] == ("/v1/rerank", {"model": "m", "query": "q", "documents": ["a", "b"]})
    rankings = {"rankings": [{"index": 1, "logit": 2}, {"index": 0, "logit": 0}]}
    with endpoint(lambda path, body: (200, rankings) if path == "/v1/ranking" else (404, {})) as (url, seen):
        assert client(RemoteReranker, url)(pairs) == [0, 2]
    assert (seen[1][1]["query"], seen[1][1]["passages"]) == ({"text": "q"}, [{"text": "a"}, {"text": "b"}])


def test_logits_that_look_like_probabilities_stay_logits():
    def respond(path, body):
        scores = [0.25, 0.75] if body["query"] == "q" else [9, -11]
        return 200, {"results": [{"index": at, "relevance_score": score} for at, score in enumerate(scores)]}

    with endpoint(respond) as (url, _):
        assert client(RemoteReranker, url)([("q", "a"), ("q", "b")]) == [0.25, 0.75]


def test_generators_key_goes_to_no_other_endpoint():
    with endpoint(lambda path, body: embeddings_reply(body)) as (url, seen):
        open_embedders(Settings(api_key="key", embedding_base_url=url), "m")[0](["ant"], queries=True)
    assert "Authorization" not in seen[0][2]


def test_ambiguous_model_and_bad_url_are_refused():
    listing = {"data": [{"id": "a"}, {"id": "b"}]}
    with endpoint(lambda path, body: (200, listing)) as (url, _), pytest.raises(InputError, match="Name one: a, b"):
        client(RemoteGenerator, url, model=None)(CHATS, 9)
    with pytest.raises(InputError, match="not a URL"):
        client(RemoteGenerator, "no-scheme/v1")


def test_endpoint_that_knows_no_template_options_is_asked_without():
    def respond(path, body):
        return (400, "Unrecognized request argument") if "chat_template_kwargs" in body else (200, COMPLETION)

    with endpoint(respond) as (url, seen):
        generator = client(RemoteGenerator, url)
        assert generator(CHATS, 9) + generator(CHATS, 9) == ["Hi.", "Hi."]
    assert ["chat_template_kwargs" in body for _, body, _ in seen] == [True, False, False]
