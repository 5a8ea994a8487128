"""Files that are cut off, incomplete or lying get one line, and nothing is allocated for what they claim."""

import random
import shutil
import struct
import tracemalloc

import pytest

from everyflop.core.errors import ModelError
from everyflop.frontend.tokenizer import load_tokenizer
from everyflop.models.config import read_spec
from everyflop.models.gguf.file import open_gguf
from everyflop.models.gguf.header import read_header
from everyflop.models.loading.hub import resolve_model
from tests.engine.common import exactly, open_llm
from tests.models.gguf.files import rewritten, write_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("whole"), "llama", {"": "Q4_K"}, num_hidden_layers=1)


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("parts"), "llama", {"": "Q4_K"}, 4, num_hidden_layers=1)


def refusal(path):
    tracemalloc.start()
    try:
        with pytest.raises(ModelError) as raised:
            read_spec(resolve_model(str(path)))
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()
    assert "\n" not in str(raised.value) and len(str(raised.value)) < 500
    return str(raised.value)


def test_a_file_cut_anywhere_is_said_to_be(model, tmp_path):
    data, end = model.read_bytes(), read_header(model).end
    for size in (4, 9, 23, 24, *random.Random(0).sample(range(25, end), 12), end, end + 1, len(data) - 1):
        (path := tmp_path / f"{size}.gguf").write_bytes(data[:size])
        assert f"is cut off or damaged: it has {size:,} bytes" in refusal(path)


@pytest.mark.parametrize(
    ("after", "skip", "claim", "said"),
    [
        (b"GGUF", 4, 1 << 60, "tensors, and the limit"),
        (b"GGUF", 12, 1 << 60, "keys, and the limit"),
        (b"GGUF", 20, (1 << 64) - 1, "is cut off or damaged"),
        (b"tokenizer.ggml.tokens", 8, 1 << 40, "entries in a list"),
        (b"tokenizer.ggml.tokens", 8, 2_000_000, "is cut off or damaged"),
        (b"tokenizer.ggml.tokens", 16, 1 << 63, "is cut off or damaged"),
        (b"tokenizer.ggml.token_type", 8, 2_000_000, "is cut off or damaged"),
        (b"token_embd.weight", 12, 1 << 62, "overlaps"),
        (b"token_embd.weight", 4, 100, "no whole number of Q4_K blocks"),
        (b"token_embd.weight", 20, 1000, "has type 1000"),
        (b"token_embd.weight", 24, (1 << 64) - 32, "its last tensor needs"),
    ],
)
def test_a_header_that_claims_too_much(model, tmp_path, after, skip, claim, said):
    data = bytearray(model.read_bytes())
    struct.pack_into("<Q", data, data.index(after) + len(after) + skip, claim)
    (path := tmp_path / "lying.gguf").write_bytes(data)
    assert said in refusal(path)


def test_no_damage_to_a_header_escapes_as_another_error(model, tmp_path):
    data, end, draw = model.read_bytes(), read_header(model).end, random.Random(1)
    # Most of the header is the vocabulary, and the sizes and tensors lie on either side of it.
    places = [*range(data.index(b"<|endoftext|>")), *range(data.index(b"tokenizer.ggml.eos"), end)]
    for index in range(150):
        damaged = bytearray(data)
        damaged[draw.choice(places)] = draw.choice([0, 1, 9, 255, draw.randrange(256)])
        (path := tmp_path / f"{index}.gguf").write_bytes(damaged)
        try:
            read_spec(resolve_model(str(path)))
            load_tokenizer(path)
        except ModelError as error:
            assert "\n" not in str(error)
        path.unlink()


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "is empty"),
        (b"<!doctype html>", "is not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"GGUF\0\0\0\3" + bytes(16), "big-endian"),
        (b"GGUF\1\0\0\0" + bytes(16), "version 1"),
    ],
)
def test_another_kind_of_file(tmp_path, content, said):
    (tmp_path / "model.gguf").write_bytes(content)
    assert said in refusal(tmp_path / "model.gguf")


def test_parts_that_are_missing_renamed_or_of_another_model(model, parts, tmp_path):
    first, second, third = (tmp_path / shutil.copy(path, tmp_path) for path in open_gguf(parts).paths)
    second.rename(tmp_path / "alone.gguf")
    assert f"{second} is missing: it is part 2 of 3" in refusal(third)
    assert "says that it is part 2 of 3" in refusal(tmp_path / "alone.gguf")
    shutil.copy(model, second)
    assert "says that it is part 1 of 1" in refusal(first)
    assert "is not a file" in refusal(tmp_path / "absent.gguf")


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"general.architecture": "rwkv7"}, "general.architecture is 'rwkv7'; the nearest that runs is llama, of"),
        ({"general.type": "adapter"}, "holds no language model"),
        ({"llama.block_count": 2_000_000_000}, "llama.block_count is 2000000000"),
        ({"llama.embedding_length": None}, "llama.embedding_length is missing"),
        ({"llama.logit_scale": 0.5}, "llama.logit_scale is 0.5; that is not supported"),
    ],
)
def test_metadata_is_refused_by_name(model, tmp_path, keys, said):
    assert said in refusal(rewritten(model, tmp_path / "other.gguf", keys=keys))


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"without": ["blk.0.ffn_up.weight"]}, "lacks the tensor blk.0.ffn_up.weight"),
        ({"keys": {"llama.feed_forward_length": 512}}, "gate_proj has shape"),
        ({"keys": {"llama.block_count": 2}}, "lacks the tensor blk.1"),
    ],
)
def test_tensors_that_do_not_fit_the_metadata(model, tmp_path, changes, said):
    with pytest.raises(ModelError, match=said):
        open_llm(rewritten(model, tmp_path / "other.gguf", **changes))


def test_a_scale_that_is_not_a_number(model, tmp_path):
    data, offset = bytearray(model.read_bytes()), read_header(model).tensors["blk.0.attn_v.weight"].offset
    data[offset + 146 : offset + 148] = b"\xff\x7f"
    (tmp_path / "nan.gguf").write_bytes(data)
    with pytest.raises(ModelError, match="v_proj holds values that are NaN"):
        open_llm(tmp_path / "nan.gguf", dtype="bfloat16")


def test_an_unknown_splitting_rule_needs_the_original_tokenizer(model, tmp_path):
    path = rewritten(model, tmp_path / "blob", keys={"tokenizer.ggml.pre": "unheard-of"})
    with pytest.raises(ModelError, match="pre is 'unheard-of'; give the original model as --tokenizer"):
        open_llm(path)
    assert open_llm(path, tokenizer=str(model.parent)).generate("the", exactly(2))[0].outputs[0].token_ids
