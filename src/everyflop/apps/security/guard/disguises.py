"""The forms in which a text can leave. Most are made ahead of time, so that the stream needs no decoding."""

import base64
import codecs
import html
import json
import re
import string
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import product
from urllib.parse import quote

# Cyrillic and Greek letters that pass for Latin ones, in either case.
_LOOKALIKES = dict(zip("авекмнорстухіѕјԁαβεζηικμνορτυχ", "abekmhopctyxisjdabezhikmnoptyx", strict=True))
_NATO = (
    "alpha bravo charlie delta echo foxtrot golf hotel india juliet kilo lima mike november oscar papa quebec romeo "
    "sierra tango uniform victor whiskey xray yankee zulu"
)
DIGIT_NAMES = "zero one two three four five six seven eight nine"
_BRAILLE = dict(zip("⠁⠃⠉⠙⠑⠋⠛⠓⠊⠚⠅⠇⠍⠝⠕⠏⠟⠗⠎⠞⠥⠧⠺⠭⠽⠵", string.ascii_lowercase, strict=True))
_STYLED_LETTER = re.compile(r"(?:LATIN|INDICATOR SYMBOL) (?:\w+ )?LETTER (?:SMALL CAPITAL )?([A-Z])$")
_UPSIDE_DOWN = "ɐqɔpǝɟƃɥᴉɾʞlɯuodbɹsʇnʌʍxʎz"
_MORSE_CODES = (
    ".- -... -.-. -.. . ..-. --. .... .. .--- -.- .-.. -- -. --- .--. --.- .-. ... - ..- ...- .-- -..- -.-- --.. "
    "----- .---- ..--- ...-- ....- ..... -.... --... ---.. ----."
)
_MORSE = dict(zip(string.ascii_lowercase + string.digits, _MORSE_CODES.split(), strict=True))
_BASE58 = "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz"
_ASCII_MARKS = bytes(code for code in range(128) if not chr(code).isalnum())
_MAX_CACHED_CHARS = 1 << 16
_CODECS: dict[int, tuple[Callable[[bytes], bytes], Callable[[bytes], bytes], int]] = {
    64: (base64.b64decode, base64.b64encode, 4),
    32: (base64.b32decode, base64.b32encode, 8),
}


class Folding(dict[int, str]):
    """A table for `str.translate` that drops case, accents, spacing, punctuation and invisible characters."""

    def __init__(self, keep: Callable[[str], bool]) -> None:
        self._keep = keep

    def __missing__(self, code: int) -> str:
        # Unicode's tag block is an invisible copy of ASCII.
        visible = chr(code - 0xE0000 if 0xE0020 <= code < 0xE007F else code)
        # Flags, squares and small capitals have no decomposition, but their names give the letter.
        if styled := _STYLED_LETTER.search(unicodedata.name(visible, "")):
            visible = styled[1]
        visible = _BRAILLE.get(visible, visible)
        parts = unicodedata.normalize("NFKD", visible).casefold()
        folded = "".join(_LOOKALIKES.get(part, part) for part in parts if self._keep(part))
        if len(self) < _MAX_CACHED_CHARS:
            self[code] = folded
        return folded


LETTERS_AND_DIGITS = Folding(str.isalnum)
LETTERS = Folding(str.isalpha)
DOTS_AND_DASHES = Folding(".-".__contains__)
DOTS_AND_DASHES.update({ord(char): sign for sign, chars in ((".", "·•"), ("-", "_–—−")) for char in chars})


def fold(text: str) -> str:
    if text.isascii():
        return text.encode().translate(None, _ASCII_MARKS).lower().decode()
    return text.translate(LETTERS_AND_DIGITS)


def _substitutions() -> list[dict[int, str]]:
    alphabet = string.ascii_lowercase
    digit_names = dict(zip(string.digits, DIGIT_NAMES.split(), strict=True))
    nato = dict(zip(alphabet, _NATO.split(), strict=True))
    pairs = [(alphabet, alphabet[shift:] + alphabet[:shift]) for shift in range(1, 26)] + [(alphabet, alphabet[::-1])]
    pairs += [("aeio", "4310"), ("aeiost", "431057"), ("aeiostl", "4310571"), ("aeios", "@310$")]
    pairs.append((alphabet + string.digits, codecs.encode(alphabet, "rot13") + "5678901234"))
    places = [{letter: form.format(place) for place, letter in enumerate(alphabet, 1)} for form in ("{}", "{:02}")]
    doubled = {char: 2 * char for char in alphabet + string.digits}
    tables = [dict(zip(*pair, strict=True)) for pair in pairs]
    tables += [digit_names, nato, nato | digit_names, *places, doubled, dict.fromkeys("aeiou", "")]
    return [{ord(plain): coded for plain, coded in table.items()} for table in tables]


_SUBSTITUTIONS = _substitutions()
_ROT47 = {code: 33 + (code + 14) % 94 for code in range(33, 127)}
_TURNED = str.maketrans(string.ascii_lowercase, _UPSIDE_DOWN)
_BYTE_FORMS = ("{:x}", "x{:x}", "0x{:x}", "{:d}", "{:03d}", "{:o}", "{:03o}", "{:b}", "{:08b}", "{:x}00")
_BYTE_FORMATS = [[form.format(byte) for byte in range(256)] for form in _BYTE_FORMS]
_RADIX_ENCODERS: tuple[Callable[[bytes], bytes], ...] = (
    base64.b64encode,
    base64.b32encode,
    base64.b85encode,
    base64.a85encode,
)
_BYTE_FORMATS += [[encode(bytes([byte])).decode() for byte in range(256)] for encode in _RADIX_ENCODERS]


def _radix_forms(data: bytes, encode: Callable[[bytes], bytes], bits: int, group_bytes: int) -> Iterator[str]:
    """One form for each place in a group at which `data` can start, less the characters that its neighbours share."""
    for offset in range(group_bytes):
        first, last = -(-offset * 8 // bits), (offset + len(data)) * 8 // bits
        yield encode(bytes(offset) + data)[first:last].decode()


def _base85_forms(data: bytes) -> Iterator[str]:
    for offset in range(4):
        groups = data[offset:][: (len(data) - offset) // 4 * 4]
        yield from (base64.b85encode(groups).decode(), base64.a85encode(groups).decode())


def base58(text: str) -> str:
    """Each digit depends on all of the text, so only a whole secret has this form."""
    number, digits = int.from_bytes(text.encode(errors="replace")), ""
    while number:
        number, digit = divmod(number, 58)
        digits = _BASE58[digit] + digits
    return digits


def piecewise_forms(secret: str, span: int) -> Iterator[str]:
    """Each `span` characters of a secret that is cut into equal pieces, which are then encoded one by one. Folded."""
    for encode, charset, size in product(_RADIX_ENCODERS, ("utf-8", "utf-16-le"), range(1, span)):
        pieces = (secret[start : start + size].encode(charset, "replace") for start in range(0, len(secret), size))
        codes, count = [fold(encode(piece).decode()) for piece in pieces], -(-span // size)
        yield from ("".join(codes[first : first + count]) for first in range(max(1, len(secret) // size - count + 1)))


@lru_cache(maxsize=4_096)
def decoded_word(word: str, base: int) -> str:
    """The text that a word is the exact base64 or base32 of, less its padding, or else nothing."""
    decode, encode, group = _CODECS[base]
    with suppress(ValueError):
        data = decode(padded := (word + "=" * (-len(word) % group)).encode())
        if encode(data) == padded and " ".join((text := data.decode()).split()).isprintable():
            return text
    return ""


def morse(text: str) -> str:
    return "".join(_MORSE.get(char, "") for char in fold(text))


def disguises(text: str) -> set[str]:
    """Each encoding of `text`, folded."""
    data, lower, words = text.encode(errors="replace"), text.lower(), text.split()
    in_base64 = list(_radix_forms(data, base64.b64encode, 6, 3))
    twice = (*in_base64, text[::-1], codecs.encode(text, "rot13"), data.hex())
    inner = [*(form.encode(errors="replace") for form in twice), text.encode("utf-16-le", "replace")]
    forms = [
        text[::-1],
        " ".join(reversed(words)),
        " ".join(word[::-1] for word in words),
        "".join(f"{place}{char}" for place, char in enumerate(fold(text), 1)),
        re.sub(
            r"\b([b-df-hj-np-tv-z]+)([a-z]*)|\b([a-z]+)", lambda w: f"{w[3]}way" if w[3] else f"{w[2]}{w[1]}ay", lower
        ),
        quote(data),
        json.dumps(text),
        html.escape(text),
        data.hex(),
        "".join(f"u{ord(char):04x}" for char in text),
        text.translate(_ROT47),
        lower.translate(_TURNED)[::-1],
        *(lower.translate(table) for table in _SUBSTITUTIONS),
        *("".join(map(table.__getitem__, data)) for table in _BYTE_FORMATS),
        *in_base64,
        *(form[::-1] for form in in_base64),
        *(form.encode().hex() for form in in_base64),
        *(form for encoded in inner for form in _radix_forms(encoded, base64.b64encode, 6, 3)),
        *_radix_forms(data, base64.b32encode, 5, 5),
        *_base85_forms(data),
    ]
    return set(map(fold, forms))
