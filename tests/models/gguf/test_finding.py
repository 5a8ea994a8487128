"""owner/name:TAG, through the Hub's own client against a small Hub on this machine."""

import threading
from http.server import ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_api

from everyflop.bench.planning.footprint import read_footprint
from everyflop.core.errors import ModelError
from everyflop.models.gguf.file import open_gguf
from everyflop.models.loading.gguf import remote
from everyflop.models.loading.gguf.choice import choose_model
from everyflop.models.loading.hub import resolve_model
from tests.models.gguf.files import write_model
from tests.models.test_hub import COMMIT, NAME, Hub, names_in

SPLIT = [f"Q8_0/m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
FILES = [
    *("m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m.iq4_xs.gguf", "m-F16.gguf", "m-BF16.gguf", "m-UD-Q4_K_XL.gguf", *SPLIT),
    *("mmproj-F16.gguf", "mtp-m-Q8_0.gguf", "m-imatrix.gguf", "README.md"),
]


@pytest.mark.parametrize(
    ("tag", "wanted"),
    [
        ("Q4_K_M", ["m-Q4_K_M.gguf"]),
        ("ud-q4_k_m", ["m-UD-Q4_K_M.gguf"]),
        ("Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        ("IQ4_XS", ["m.iq4_xs.gguf"]),
        ("f16", ["m-F16.gguf"]),
        ("Q8_0", SPLIT),
        (SPLIT[1], SPLIT),
        ("m-BF16.gguf", ["m-BF16.gguf"]),
    ],
)
def test_a_tag_picks_one_model(tag, wanted):
    assert choose_model(FILES, tag, NAME) == wanted


@pytest.mark.parametrize(
    ("files", "tag", "said"),
    [
        (FILES, "Q4_K", "no Q4_K file. Give owner/name:TAG, with one of Q8_0, BF16, F16, Q4_K_M, UD-Q4_K_M,"),
        (FILES, None, "several GGUF models"),
        (["a-Q4_0.gguf", "b-Q4_0.gguf"], "Q4_0", "with one of a-Q4_0, b-Q4_0"),
        (["model.safetensors"], "Q4_0", "has no GGUF model"),
    ],
)
def test_an_unclear_choice_lists_what_there_is(files, tag, said):
    with pytest.raises(ModelError, match=said):
        choose_model(files, tag, NAME)


class RangeHub(Hub):
    def do_GET(self):
        self.path = self.path.replace("/resolve/main/", f"/resolve/{COMMIT}/")
        super().do_GET()

    def answer(self, status, body):
        if span := self.headers.get("Range"):
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            status, body = 206, body[first : last + 1]
        self.server.sent += len(body) * (self.command == "GET")
        super().answer(status, body)


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    return open_gguf(write_model(tmp_path_factory.mktemp("parts"), "llama", {"": "Q8_0"}, 6, num_hidden_layers=1)).paths


@pytest.fixture
def hub(parts, monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), RangeHub)
    server.requests = server.sent = 0
    server.files = dict.fromkeys(FILES, b"other") | dict(zip(SPLIT, (path.read_bytes() for path in parts), strict=True))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    settings = {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(tmp_path)}
    for name, value in (settings | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
        monkeypatch.setattr(constants, name, value)
    yield server
    server.shutdown()
    server.server_close()


def test_only_the_tags_parts_are_downloaded_and_they_serve_offline(hub, monkeypatch):
    path = resolve_model(f"{NAME}:q8_0")
    assert names_in(path.parents[1]) == set(SPLIT) and len(open_gguf(path).paths) == 2
    assert resolve_model(f"{NAME}/{SPLIT[0]}") == resolve_model(f"{path.parents[1]}:Q8_0") == path
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.files = {}
    assert resolve_model(f"{NAME}:Q8_0") == path


def test_a_repository_with_no_tag_lists_its_tags(hub):
    with pytest.raises(ModelError, match="Give owner/name:TAG, with one of Q8_0"):
        resolve_model(NAME)


def test_plan_fetches_only_the_headers(hub, parts, monkeypatch):
    monkeypatch.setattr(remote, "FIRST_BYTES", 1000)
    assert read_footprint(f"{NAME}:Q8_0").weight_bytes == read_footprint(str(parts[0])).weight_bytes
    assert hub.sent < sum(path.stat().st_size for path in parts) / 10
