"""Images as people save and send them: formats, limits, places in a conversation, and where they may come from."""

import base64
import random
import struct
import threading
import time
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address

import numpy as np
import pytest
from PIL import Image

from everyflop.api.arguments import prompt_job
from everyflop.core.errors import ContextLengthError, RequestError
from everyflop.core.sampling import SamplingParams
from everyflop.frontend.beam_search import BeamSearch
from everyflop.frontend.chat_format import Conversation
from everyflop.frontend.images import fetch, files, reader
from everyflop.frontend.prompts import PromptOptions
from tests.pictures import data_url, file_of, image_part, noise, save_image_tokenizer, seeing_frontend

PICTURE = noise(64, 32)
FRAMED = "<|vision_start|><|image_pad|><|vision_end|>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its processor leaves an image as it is, if the sides are multiples of 32."""
    return save_image_tokenizer(tmp_path_factory.mktemp("qwen"), {"model_type": "qwen3_vl"}, {"min_pixels": 1024})


@pytest.fixture(scope="module")
def frontend(folder):
    return seeing_frontend(folder)


def ask(frontend, *parts, **options):
    conversation = Conversation(messages=[{"role": "user", "content": list(parts)}])
    return frontend.chat_job(conversation, SamplingParams(), PromptOptions(**options))


def seen(frontend, image):
    return ask(frontend, image_part(image)).images[0][0].pixels.array()[0].astype(int)


def png_header(width, height):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0)) + chunk(b"IDAT", b"")
    )


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_a_photograph_is_turned_upright_as_in_transformers(frontend, kind):
    from transformers.image_utils import load_image

    exif = Image.Exif()
    for exif[0x0112] in range(10):
        url = data_url(file_of(PICTURE, kind, exif=exif))
        assert (seen(frontend, url) == load_image(url)).all(), exif


def test_transparency_is_composited_as_in_transformers(frontend):
    from transformers.image_transforms import convert_to_rgb

    picture = noise(512, 608).convert("RGBA")
    picture.putalpha(noise(512, 608, seed=1).getchannel(0))
    assert (seen(frontend, picture) == convert_to_rgb(picture, return_numpy=True)).all()


def test_every_kind_of_colour_becomes_the_rgb_that_a_viewer_shows(frontend):
    def plain(mode, colour):
        return Image.new(mode, (32, 32), colour)

    keyed = plain("P", 1)
    keyed.putpalette([9, 9, 9, 0, 0, 0])
    for saved, colour in (
        (file_of(plain("RGBA", (0, 0, 200, 0))), (255, 255, 255)),
        (file_of(plain("RGBA", (0, 0, 255, 128)), "WEBP", lossless=True), (127, 127, 255)),
        (file_of(plain("LA", (0, 51))), (204, 204, 204)),
        (file_of(keyed, transparency=1), (255, 255, 255)),
        (file_of(keyed, "GIF", transparency=1, optimize=False), (255, 255, 255)),
        (file_of(plain("CMYK", (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (file_of(plain("I;16", 100 * 257)), (100, 100, 100)),
        (file_of(plain("1", 1)), (255, 255, 255)),
        (file_of(plain("RGB", "red"), "GIF", save_all=True, append_images=[plain("RGB", "blue")]), (255, 0, 0)),
    ):
        assert abs(seen(frontend, saved) - colour).max() <= 1, saved[:40]


def test_every_spelling_of_one_image_gives_one_digest(frontend, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_PIECE", 61)
    saved, url = file_of(PICTURE), data_url(PICTURE)
    (path := tmp_path / "a.png").write_bytes(saved)
    urls = [
        f" {url.replace('image/png', 'image/jpeg')}\n",
        "DATA:image/png;charset=utf-8;BASE64," + base64.encodebytes(saved).decode().replace("\n", "\r\n"),
        "data:;base64," + base64.urlsafe_b64encode(saved).decode().rstrip("="),
        url.replace("+", "%2B"),
    ]
    parts = [
        *map(image_part, urls),
        {"type": "image_url", "image_url": url},
        {"image_url": url},
        {"type": "input_image", "image_url": url, "detail": "low"},
        {"type": "image", "url": url},
        {"type": "image", "source": {"type": "base64", "data": url.partition(",")[2]}},
        *({"type": "image_pil", "image_pil": own} for own in (PICTURE, saved, path, np.asarray(PICTURE))),
        {"type": "image", "image": np.asarray(PICTURE).transpose(2, 0, 1)},
    ]
    images = ask(frontend, *parts).images[0]
    assert len(images) == len(parts) and len({image.pixels.digest for image in images}) == 1


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (b"<html>", "not a PNG, JPEG, WebP or GIF"),
        (file_of(PICTURE, "TIFF"), "not a PNG, JPEG, WebP or GIF"),
        (file_of(PICTURE)[:-900], "damaged or cut off"),
        (file_of(PICTURE, "JPEG")[:-300], "damaged or cut off"),
        (png_header(8193, 8192), "8,193 x 8,192"),
        (png_header(60_000, 60_000), "limit of 67,108,864 pixels"),
        (file_of(noise(603, 3)), "over 200 times"),
        ("data:image/png;base64,A", "not valid base64"),
        ("ftp://pictures.invalid/a.png", "must begin with data:"),
        ("a.png", "must begin with data:"),
    ],
    ids=range(10),
)
def test_a_bad_image_is_named_with_its_fault(frontend, given, words):
    with pytest.raises(RequestError, match=rf"messages\[0\].content\[1\].*{words}"):
        ask(frontend, image_part(PICTURE), image_part(given))


def test_a_damaged_file_is_read_or_refused_and_nothing_else(frontend):
    draw = random.Random(0)
    for kind in ("PNG", "JPEG", "WEBP", "GIF") * 40:
        data = bytearray(file_of(noise(32, 32), kind))
        data[draw.randrange(len(data) if draw.random() < 0.5 else 6, len(data) + 1) // 20] ^= 1 << draw.randrange(8)
        try:
            assert seen(frontend, bytes(data)).shape[2] == 3
        except RequestError as error:
            assert "messages[0].content[0]" in str(error) or isinstance(error, ContextLengthError)


def test_limits_on_a_prompts_images(folder, monkeypatch):
    parts = [image_part(noise(64, 64, seed)) for seed in range(30)]
    with pytest.raises(RequestError, match="3 images, and --limit-mm-per-prompt allows 2"):
        ask(seeing_frontend(folder, limit={"image": {"count": 2}}), *parts[:3])
    with pytest.raises(ContextLengthError):
        ask(seeing_frontend(folder, context=100), *parts, image_part(b"never read"))
    monkeypatch.setattr(reader, "MAX_PROMPT_PIXELS", 2 * 64 * 64)
    frontend = seeing_frontend(folder)
    with pytest.raises(RequestError, match=r"content\[2\].*pixels in all"):
        ask(frontend, *parts[:3])
    # Those that were decoded before cost nothing now.
    assert len(ask(frontend, *parts[:4]).images[0]) == 4


def test_text_that_spells_image_tokens_takes_no_image(frontend):
    job = ask(frontend, f"Is {FRAMED} a token?", image_part(PICTURE), "<|image_pad|>")
    ((start, length),), decode = job.images[0][0].spans, frontend.tokenizer.decode
    assert decode(job.prompts[0][:start], False).endswith(f"Is {FRAMED} a token?<|vision_start|>") and length == 2
    assert decode(job.prompts[0][start + length :], False).startswith("<|vision_end|><|image_pad|><|im_end|>")


def test_images_keep_their_place_through_every_templates_reshaping(folder, data_dir):
    pictures = [noise(32 * columns, 32) for columns in range(1, 6)]
    parts = [
        [f"before{number}", image_part(picture), f"after{number} {FRAMED}"] for number, picture in enumerate(pictures)
    ]
    calls = [{"id": f"call0000{name}", "function": {"name": "look", "arguments": "{}"}} for name in "ab"]
    messages = [
        {"role": "system", "content": parts[0]},
        {"role": "user", "content": parts[1]},
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call0000b", "content": parts[3]},
        {"role": "tool", "tool_call_id": "call0000a", "content": parts[2]},
        {"role": "user", "content": parts[4]},
    ]
    for path in sorted(set((data_dir / "templates").glob("*.jinja")) - {data_dir / "templates/gptoss.jinja"}):
        frontend = seeing_frontend(folder, chat_template=str(path))
        job = frontend.chat_job(Conversation(messages=messages), SamplingParams())
        assert [image.pixels.width for image in job.images[0]] == [32, 64, 96, 128, 160], path.name
        for number, ((start, length),) in enumerate(image.spans for image in job.images[0]):
            assert frontend.tokenizer.decode(job.prompts[0][:start]).endswith(f"before{number}"), path.name
            assert frontend.tokenizer.decode(job.prompts[0][start + length :]).startswith(f"after{number}")


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_keeps_whole_images_in_their_places(frontend, side):
    parts = ["a", image_part(noise(96, 64)), "b", image_part(noise(128, 64)), "c"]
    whole = ask(frontend, *parts).prompts[0]
    slot, counts = frontend.tokenizer.added_tokens["<|image_pad|>"], set()
    for kept in range(1, len(whole) + 2):
        job = ask(frontend, *parts, truncate_tokens=kept, truncation_side=side)
        (tokens,), images = job.prompts, job.images.get(0, [])
        assert kept - 8 < len(tokens) <= kept
        assert tokens == (whole[: len(tokens)] if side == "right" else whole[-len(tokens) :])
        places = [place for image in images for start, length in image.spans for place in range(start, start + length)]
        assert places == [place for place, token in enumerate(tokens) if token == slot]
        assert all(image.spans[0][1] * 1024 == image.pixels.width * image.pixels.height for image in images)
        counts.add(len(images))
    assert counts == {0, 1, 2}


def test_multi_modal_data_goes_with_text_token_ids_samples_and_beams(frontend):
    text, data, params = f"A{FRAMED}B", {"multi_modal_data": {"image": [PICTURE]}}, SamplingParams(n=2)
    job = prompt_job(frontend, {"prompt": text} | data, params)
    by_ids = prompt_job(frontend, {"prompt_token_ids": frontend.tokenizer.encode(text)} | data, params)
    assert (by_ids.prompts, by_ids.images) == (job.prompts, job.images)
    assert [request.images for request in job.requests(iter(range(2)), None)] == [job.images[0]] * 2
    assert BeamSearch(job, frontend.info).next_job().images == job.images
    smaller = prompt_job(frontend, {"prompt": text, "mm_processor_kwargs": {"max_pixels": 1024}} | data, params)
    assert smaller.images[0][0].pixels.width == 32
    with pytest.raises(RequestError, match=r"2 times, and multi_modal_data has 1"):
        prompt_job(frontend, {"prompt": text * 2} | data, params)


def test_local_files_are_read_only_within_the_allowed_folder(folder, frontend, tmp_path):
    (allowed := tmp_path / "my pictures").mkdir()
    for path in (allowed / "a.png", tmp_path / "b.png", tmp_path / "my pictures.png"):
        PICTURE.save(path)
    (allowed / "link.png").symlink_to(tmp_path / "b.png")
    with pytest.raises(RequestError, match="only with --allowed-local-media-path"):
        seen(frontend, (allowed / "a.png").as_uri())
    frontend = seeing_frontend(folder, allowed_local_media_path=str(allowed))
    assert (seen(frontend, (allowed / "a.png").as_uri()) == PICTURE).all()
    for ending in ("/link.png", "/../b.png", "/%2e%2e/b.png", ".png", "/none.png", "/a.png%00", ""):
        with pytest.raises(RequestError, match="not a file within"):
            seen(frontend, allowed.as_uri() + ending)


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.headers["Host"].partition(":")[0], self.path))
        with suppress(ConnectionError):
            self.answer(*self.path[1:].partition("/")[::2])

    def answer(self, kind, rest):
        if kind == "slow":
            self.wfile.write(b"HTTP/1.0 200 OK\r\n" + b"\r\n" * (rest == "body"))
            for _ in range(500):
                self.wfile.write(b"x")
                time.sleep(0.02)
            return
        target = {"to": f"http://{rest}:{self.server.server_port}/a.png", "loop": "/loop", "file": "file:///a.png"}
        self.send_response(302 if kind in target else 404 if kind == "gone" else 200)
        self.send_header("Location", target.get(kind, ""))
        self.end_headers()
        self.wfile.write(bytes(20_000) if kind == "large" else file_of(PICTURE))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def site(monkeypatch):
    """A server on loopback, to which a pretend resolver sends every name. Only `public.test` counts as public."""
    server, looked_up = ThreadingHTTPServer(("127.0.0.1", 0), Site), []
    server.asked, really_public = [], fetch.is_public
    monkeypatch.setattr(fetch, "resolve", lambda host, port: looked_up.append(host) or ["127.0.0.1"])
    monkeypatch.setattr(fetch, "is_public", lambda address: looked_up[-1] == "public.test" or really_public(address))
    server.url = lambda host, path="a.png": f"http://{host}:{server.server_port}/{path}"
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_by_default_only_public_addresses_are_fetched_from(frontend, site):
    assert (seen(frontend, site.url("public.test", "to/public.test")) == PICTURE).all()
    for url in (site.url("inner.test"), site.url("127.0.0.1"), site.url("public.test@inner.test")):
        with pytest.raises(RequestError, match="no public address"):
            seen(frontend, url)
    with pytest.raises(RequestError, match=r"inner\.test has no public address"):
        seen(frontend, site.url("public.test", "to/inner.test"))
    assert {host for host, _ in site.asked} == {"public.test"}


def test_allowed_domains_narrow_and_widen(folder, site):
    listed = seeing_frontend(folder, allowed_media_domains=["Inner.test:80"])
    assert (seen(listed, site.url("INNER.test", "ein Bild ä.png?a=b")) == PICTURE).all()
    for url in (site.url("public.test"), site.url("sub.inner.test"), site.url("inner.test", "to/public.test")):
        with pytest.raises(RequestError, match="not among --allowed-media-domains"):
            seen(listed, url)
    assert site.asked == [("inner.test", "/ein%20Bild%20%C3%A4.png?a=b"), ("inner.test", "/to/public.test")]
    both = seeing_frontend(folder, allowed_media_domains=["*", "inner.test"])
    assert (seen(both, site.url("public.test", "to/inner.test")) == PICTURE).all()
    with pytest.raises(RequestError, match="no public address"):
        seen(both, site.url("other.test"))


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("gone", "status 404"),
        ("loop", "redirects more than 5"),
        ("file", "not an http or https address"),
        ("large", "larger than the limit"),
        ("slow/head", "did not arrive within"),
        ("slow/body", "did not arrive within"),
    ],
)
def test_a_fetch_is_bounded(frontend, site, monkeypatch, path, words):
    monkeypatch.setattr(fetch, "MAX_FILE_BYTES", 10_000)
    monkeypatch.setattr(reader, "FETCH_TIMEOUT_S", 0.2 if "slow" in path else 60)
    with pytest.raises(RequestError, match=words):
        seen(frontend, site.url("public.test", path))


def test_which_addresses_are_public():
    """Only numbers are judged here. Nothing is looked up or connected to."""
    inner = [
        "0.0.0.0",
        "10.1.2.3",
        "100.64.0.1",
        "127.9.9.9",
        "169.254.0.9",
        "172.16.0.1",
        "192.168.0.1",
        "224.0.0.9",
        "255.255.255.255",
    ]
    carried = [prefix + address for address in inner for prefix in ("::ffff:", "64:ff9b::", "::")]
    others = ["::1", "fe80::1", "fd00::1", "fec0::1", "ff0e::1", "2002:a01:203::1", "2001::1", "64:ff9b:1::1"]
    assert not any(fetch.is_public(ip_address(address)) for address in inner + carried + others)
    assert all(fetch.is_public(ip_address(address)) for address in ("11.0.0.1", "64:ff9b::11.0.0.1", "2600::1"))
