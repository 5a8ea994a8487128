import gzip

import pytest

from everyflop.core.errors import InputError
from everyflop.support.files import read_text

WESTERN = "Größe, café and mañana cost 5 € at 20 °C.\n“Quoted” – it’s José’s.\n"
SAMPLES = [
    *((encoding, WESTERN) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
    ("cp1252", WESTERN),
    ("cp1252", "Price: 5 €\n"),
    ("cp1252", "name,age\nMüller,3\nSøren,4\n"),
    ("cp1252", "plain text\n" * 30_000 + "café\n"),
    ("utf-8", "plain text\n" * 30_000 + "café 東京\n"),
    ("utf-8", '<meta charset="windows-1251"> is a tag, café\n'),
    ("utf-8", "\x1b[31mred\x1b[0m\n"),
    ("utf-8", "%PDF-1.4 opens which kind of file?\n"),
    ("utf-8", "a +AGE- b\n"),
    ("utf-8", ""),
    ("cp1252", "name,age\nMuñoz,3\nPeña,41\nHélène,7\nIbáñez,9\nSmith,30\n"),
    ("cp1251", "Привет, как дела?\nЧто такое видеокарта?\n"),
    ("cp1251", "plain text\n" * 30_000 + "Привет, как дела? Что такое видеокарта?\n"),
    ("gbk", "plain text\n" * 30_000 + "你好，请介绍一下你自己。\n"),
    ("shift_jis", "plain text\n" * 30_000 + "こんにちは、元気ですか。\n"),
    ("utf-16-le", "Привет\nЧто такое видеокарта?\n"),
    ("utf-16", "上上下\nਊਊ\nplain text\n"),
    ("gbk", "你好，请介绍一下你自己。\n"),
    ("shift_jis", "こんにちは、元気ですか。\n"),
    ("cp1253", "Γιατί είναι μπλε ο ουρανός;\n"),
    ("cp949", "안녕하세요 반갑습니다\n"),
]


@pytest.mark.parametrize(("encoding", "text"), SAMPLES, ids=[f"{e}-{len(text)}" for e, text in SAMPLES])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_text_reads_the_same_in_any_encoding(tmp_path, encoding, text, pack):
    (path := tmp_path / "a.txt").write_bytes(pack(text.replace("\n", "\r\n").encode(encoding)))
    assert read_text(path) == text


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Perché il cielo è blu?\n"),
        ("cp1252", "Què és això?\n"),
        ("cp1250", "Dlaczego niebo jest błękitne? Proszę o krótką odpowiedź.\n"),
        ("cp1250", "Proč je obloha modrá? Odpovězte stručně.\n"),
        ("cp1257", "Kodėl dangus yra mėlynas?\n"),
        ("shift_jis", "name,age\nハワイ,65\nケンタッキー,81\n"),
    ],
)
def test_text_that_the_detector_is_unsure_of_is_never_misread(tmp_path, encoding, text):
    (path := tmp_path / "a.txt").write_bytes(text.encode(encoding))
    try:
        outcome = read_text(path)
    except InputError as error:
        outcome = str(error)
    assert outcome == text or outcome.startswith(f"{path}: its encoding is ambiguous (")


@pytest.mark.parametrize("data", [b"\x89PNG\r\n\x1a\n" + bytes(range(256)), b"\x00\x01\x02\x03" * 9])
def test_binary_file_is_refused(tmp_path, data):
    (path := tmp_path / "a.txt").write_bytes(data)
    with pytest.raises(InputError, match="is not text"):
        read_text(path)
