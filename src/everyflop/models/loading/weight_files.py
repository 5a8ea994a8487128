"""Which of a folder's files hold the model's weights. Where there is an index, it decides. No torch."""

from pathlib import Path, PurePosixPath
from typing import NamedTuple

from everyflop.core.errors import ModelError
from everyflop.models.config import read_fields


class FileLayout(NamedTuple):
    """`shards` finds the files of a checkpoint that has neither the index nor the single file."""

    single: str
    shards: str
    # What the same folder may hold besides, under names that `shards` matches.
    others: tuple[str, ...] = ()

    @property
    def index_file(self) -> str:
        return f"{self.single}.index.json"


HF_FILES = FileLayout("model.safetensors", "*.safetensors", ("consolidated*", "adapter_model*"))
MISTRAL_FILES = FileLayout("consolidated.safetensors", "consolidated*.safetensors")


class WeightFiles(NamedTuple):
    """`homes` has the file of each tensor that the index lists."""

    layout: FileLayout
    paths: list[Path]
    homes: dict[str, Path]


def layouts_for(load_format: str, config_format: str = "auto") -> tuple[FileLayout, ...]:
    """In the order in which they are tried. Mistral's repositories often hold the weights in both."""
    if load_format == "mistral":
        return (MISTRAL_FILES,)
    if load_format == "hf":
        return (HF_FILES,)
    return (MISTRAL_FILES, HF_FILES) if config_format == "mistral" else (HF_FILES, MISTRAL_FILES)


ANY_LAYOUT = layouts_for("auto")


def read_index(folder: Path, layout: FileLayout) -> dict[str, str]:
    """Each tensor's file, or nothing where there is no index."""
    if not (path := folder / layout.index_file).is_file():
        return {}
    index = read_fields(path)
    files = index.nested("weight_map").values
    if not files or not all(isinstance(name, str) and name and "\0" not in name for name in files.values()):
        index.refuse("weight_map", "it must give each tensor's file")
    for name in sorted(set(files.values())):
        if name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise ModelError(f"{path} names {name}, which is outside the model's folder.")
    return files


def present_files(folder: Path, layout: FileLayout) -> WeightFiles | None:
    """An index none of whose files exist is left from an earlier save, or was copied from another repository."""
    homes = {tensor: folder / name for tensor, name in read_index(folder, layout).items()}
    if any(path.exists() for path in set(homes.values())):
        return WeightFiles(layout, sorted(set(homes.values())), homes)
    if (folder / layout.single).exists():
        return WeightFiles(layout, [folder / layout.single], {})
    shards = [path for path in sorted(folder.glob(layout.shards)) if not any(map(path.match, layout.others))]
    return WeightFiles(layout, shards, {}) if shards else None


def find_weight_files(folder: Path, layouts: tuple[FileLayout, ...] = ANY_LAYOUT) -> WeightFiles:
    for layout in layouts:
        if found := present_files(folder, layout):
            return found
    for layout in layouts:
        if names := read_index(folder, layout):
            raise ModelError(
                f"{folder / min(names.values())} is missing, and {layout.index_file} names it. Download it."
            )
    wanted = " or ".join(layout.single for layout in layouts)
    raise ModelError(
        f"{folder} has no .safetensors weights ({wanted}, or shards). "
        "Name a GGUF model by its file, or as owner/name:Q4_K_M. Pickles are never loaded; "
        "--load-format dummy needs none."
    )
