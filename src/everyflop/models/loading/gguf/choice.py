"""Picks one model among the GGUF files of a folder or a repository, by the tag in `owner/name:Q4_K_M`. No torch."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from everyflop.core.errors import ModelError
from everyflop.models.gguf.file import PART_NAME, part_names

# Vision towers, draft heads and calibration data lie beside the models, under the same tags.
_COMPANION = re.compile(r"(^|[-._])(mmproj|imatrix\.gguf$)|^(mtp|eagle3|dflash)-", re.IGNORECASE)
_TAG = re.compile(r"[-._]((?:UD-)?(?:[IT]?Q\d\w*|B?F\d+|MXFP4\w*))(?=[-.]|$)", re.IGNORECASE)
MOST_LISTED = 40


def models_among(names: Iterable[str]) -> list[str]:
    """The first file of each."""
    files = (name for name in names if name.lower().endswith(".gguf"))
    return sorted({part_names(name)[0] for name in files if not _COMPANION.search(PurePosixPath(name).name)})


def choose_model(names: Iterable[str], tag: str | None, place: str) -> list[str]:
    """The files of the model whose name ends in `tag`. With none, there must be only one model."""
    found = every = models_among(names)
    if not every:
        raise ModelError(f"{place} has no GGUF model.")
    if tag is not None:
        ending = re.compile(
            rf"(^|[-._/]){re.escape(_stem(tag) if tag.lower().endswith('.gguf') else tag)}$", re.IGNORECASE
        )
        found = [name for name in every if ending.search(_stem(name))]
        # Q4_K_M also ends UD-Q4_K_M, and a model may be there both whole and in parts.
        found = [name for name in found if _tag(name).lower() == tag.lower()] or found
        found = found[:1] if _are_one(found) else found
    if len(found) == 1:
        return part_names(found[0])
    tags = [_tag(name) for name in found or every]
    choices = tags if len(set(tags)) == len(tags) else [_stem(name) for name in found or every]
    fault = f"no {tag} file" if not found else f"several {tag + ' ' if tag else ''}GGUF models"
    raise ModelError(f"{place} has {fault}. Give {place}:TAG, with one of {', '.join(choices[:MOST_LISTED])}.")


def _stem(name: str) -> str:
    return part[1] if (part := PART_NAME.fullmatch(name)) else name[: -len(".gguf")]


def _tag(name: str) -> str:
    tags = _TAG.findall(stem := _stem(name))
    return tags[-1] if tags and stem.endswith(tags[-1]) else stem


def _are_one(names: list[str]) -> bool:
    return len({PurePosixPath(_stem(name)).name for name in names}) == 1
