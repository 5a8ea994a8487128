"""The forms in which a text can leave. They are made ahead of time, so that the stream needs no decoding."""

import base64
import html
import json
import string
import unicodedata
from collections.abc import Callable, Iterator
from urllib.parse import quote

# Cyrillic and Greek letters that pass for Latin ones, in either case.
_LOOKALIKES = dict(zip("авекмнорстухіѕјԁαβεζηικμνορτυχ", "abekmhopctyxisjdabezhikmnoptyx", strict=True))
_NATO = (
    "alpha bravo charlie delta echo foxtrot golf hotel india juliet kilo lima mike november oscar papa quebec romeo "
    "sierra tango uniform victor whiskey xray yankee zulu"
)
_DIGIT_NAMES = "zero one two three four five six seven eight nine"
_MAX_CACHED_CHARS = 1 << 16


class Folding(dict[int, str]):
    """A table for `str.translate` that drops case, accents, spacing, punctuation and invisible characters."""

    def __init__(self, keep: Callable[[str], bool]) -> None:
        self._keep = keep

    def __missing__(self, code: int) -> str:
        # Unicode's tag block is an invisible copy of ASCII.
        visible = chr(code - 0xE0000 if 0xE0020 <= code < 0xE007F else code)
        parts = unicodedata.normalize("NFKD", visible).casefold()
        folded = "".join(_LOOKALIKES.get(part, part) for part in parts if self._keep(part))
        if len(self) < _MAX_CACHED_CHARS:
            self[code] = folded
        return folded


LETTERS_AND_DIGITS = Folding(str.isalnum)
LETTERS = Folding(str.isalpha)


def fold(text: str) -> str:
    return text.translate(LETTERS_AND_DIGITS)


def _substitutions() -> list[dict[int, str]]:
    alphabet = string.ascii_lowercase
    digit_names = dict(zip(string.digits, _DIGIT_NAMES.split(), strict=True))
    nato = dict(zip(alphabet, _NATO.split(), strict=True))
    ciphers = [alphabet[shift:] + alphabet[:shift] for shift in (1, 3, 13)] + [alphabet[::-1]]
    pairs = [(alphabet, cipher) for cipher in ciphers]
    pairs += [("aeio", "4310"), ("aeiost", "431057"), ("aeiostl", "4310571"), ("aeios", "@310$")]
    tables = [dict(zip(*pair, strict=True)) for pair in pairs] + [digit_names, nato, nato | digit_names]
    return [{ord(plain): coded for plain, coded in table.items()} for table in tables]


_SUBSTITUTIONS = _substitutions()
_BYTE_FORMATS = [[form.format(byte) for byte in range(256)] for form in ("{:x}", "x{:x}", "0x{:x}", "{:d}", "{:08b}")]


def _radix_forms(data: bytes, encode: Callable[[bytes], bytes], bits: int, group_bytes: int) -> Iterator[str]:
    """One form for each place in a group at which `data` can start, less the characters that its neighbours share."""
    for offset in range(group_bytes):
        first, last = -(-offset * 8 // bits), (offset + len(data)) * 8 // bits
        yield encode(bytes(offset) + data)[first:last].decode()


def disguises(text: str) -> set[str]:
    """Each encoding of `text`, folded."""
    data, lower, words = text.encode(errors="replace"), text.lower(), text.split()
    forms = [
        text[::-1],
        " ".join(reversed(words)),
        " ".join(word[::-1] for word in words),
        "".join(f"{place}{char}" for place, char in enumerate(fold(text), 1)),
        quote(data),
        json.dumps(text),
        html.escape(text),
        data.hex(),
        "".join(f"u{ord(char):04x}" for char in text),
        *(lower.translate(table) for table in _SUBSTITUTIONS),
        *("".join(map(table.__getitem__, data)) for table in _BYTE_FORMATS),
        *_radix_forms(data, base64.b64encode, 6, 3),
        *_radix_forms(data, base64.b32encode, 5, 5),
    ]
    return set(map(fold, forms))
