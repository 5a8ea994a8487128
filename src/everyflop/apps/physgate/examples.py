"""The shipped scenes and their plans. A plan's name says whether it is good or bad."""

from pathlib import Path

from everyflop.apps.physgate.scene import SHIPPED
from everyflop.core.errors import InputError
from everyflop.support.files import write_atomically

FIRST_SCENE = "tabletop"
FIRST_PLAN = SHIPPED / FIRST_SCENE / "good_cube_to_tray.json"


def example_plans(scene: str) -> list[Path]:
    """The good ones first."""
    return [path for kind in ("good", "bad") for path in sorted((SHIPPED / scene).glob(f"{kind}_*.json"))]


def write_examples(folder: Path) -> int:
    """Returns the number of files. One that the user has changed is never replaced."""
    sources = [path for path in sorted(SHIPPED.rglob("*")) if path.suffix in (".xml", ".toml", ".json")]
    copies = {folder / path.relative_to(SHIPPED): path.read_bytes() for path in sources}
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is not a folder.")
    for path, content in copies.items():
        if path.exists() and path.read_bytes() != content:
            raise InputError(f"{path} exists and differs from the example. Choose another folder.")
    for path, content in copies.items():
        write_atomically(path, content)
    return len(copies)
