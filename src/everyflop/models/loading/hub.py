"""Finds a model's folder or GGUF file: on disk, in the Hugging Face cache, or on the Hub. No code is fetched or run."""

import glob
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from everyflop.core.config import EngineConfig
from everyflop.core.errors import ModelError
from everyflop.models.config import CONFIG_FILES
from everyflop.models.gguf.file import GgufFile, is_gguf, open_gguf, part_names
from everyflop.models.loading.gguf.choice import choose_model, models_among
from everyflop.models.loading.gguf.remote import remote_headers
from everyflop.models.loading.tokenizer_files import TOKENIZER_FILES
from everyflop.models.loading.weight_files import (
    ANY_LAYOUT,
    MISTRAL_FILES,
    FileLayout,
    layouts_for,
    present_files,
    read_index,
)
from everyflop.models.quantized.config import SIDE_FILES

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
_SMALL_FILES = (
    *(*CONFIG_FILES.values(), "generation_config.json", "preprocessor_config.json", *SIDE_FILES, *TOKENIZER_FILES),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json", "[0-9]_*/config.json"),
    *(ADAPTER_FILES[0], *(layout.index_file for layout in ANY_LAYOUT)),
)

log = logging.getLogger(__name__)


def model_folder(config: EngineConfig, weights: bool = True, extra_files: Sequence[str] = ()) -> Path:
    """The folder of the model that `config` names. Dummy weights need none downloaded."""
    layouts = layouts_for(config.load_format, config.config_format)
    wanted = layouts if weights and config.load_format != "dummy" else ()
    return _resolve(_Repository(config.model, config.revision, config.download_dir), wanted, extra_files)


def resolve_model(
    model: str, revision: str | None = None, weights: bool = True, download_dir: str | None = None
) -> Path:
    """The same for a model beside the engine's own, such as a draft model or a tokenizer's."""
    return _resolve(_Repository(model, revision, download_dir), ANY_LAYOUT if weights else ())


def resolve_adapter(adapter: str | Path, revision: str | None = None, download_dir: str | None = None) -> Path:
    """The folder of a PEFT adapter that is given as one, or as a Hub id."""
    repository = _Repository(str(adapter), revision, download_dir, "an adapter")
    return repository.local_folder() or repository.download(ADAPTER_FILES)


def _resolve(repository: "_Repository", layouts: tuple[FileLayout, ...], extra_files: Sequence[str] = ()) -> Path:
    if is_gguf(path := Path(repository.name).expanduser()):
        return path.with_name(part_names(path.name)[0])
    if tagged := _split_tag(repository):
        return _fetch_gguf(tagged[0], choose_model(tagged[0].file_names(), tagged[1], tagged[0].name))
    local = repository.local_folder()
    folder = local or repository.download([*_SMALL_FILES, *extra_files])
    if not any((folder / name).is_file() for name in CONFIG_FILES.values()):
        if (folder / ADAPTER_FILES[0]).is_file():
            raise ModelError(f"{repository.name} is a LoRA adapter. Load its base model, and give it as an adapter.")
        if models_among(names := repository.file_names()):
            return _fetch_gguf(repository, choose_model(names, None, repository.name))
        raise ModelError(f"{repository.name} has no config.json or params.json, so it is not a model that can be read.")
    if local is None:
        # A snapshot's folder is named for its commit. The branch may move while the weights are fetched.
        _download_weights(replace(repository, revision=folder.name), folder, layouts)
    return folder


def gguf_for_sizes(model: str) -> GgufFile | None:
    """The headers of a GGUF model. Of one on the Hub, nothing more is fetched."""
    if is_gguf(path := Path(model).expanduser()):
        return open_gguf(path)
    if (tagged := _split_tag(_Repository(model, None, None))) is None:
        return None
    repository, tag = tagged
    names = choose_model(repository.file_names(), tag, repository.name)
    if folder := repository.local_folder():
        return open_gguf(folder / names[0])
    with repository.hub_errors():
        return remote_headers(repository.name, names)


def _split_tag(repository: "_Repository") -> tuple["_Repository", str] | None:
    """A GGUF model is named as owner/name:TAG, folder:TAG or owner/name/FILE.gguf."""
    name = repository.name
    if Path(name).expanduser().exists():
        return None
    if tagged := re.fullmatch(r"(.+):([^:]+)", name):
        return replace(repository, name=tagged[1]), tagged[2]
    if not name.lower().endswith(".gguf"):
        return None
    if (file := re.fullmatch(r"(\w[\w.-]*/[\w.-]+)/(.+)", name)) and not Path(name.partition("/")[0]).is_dir():
        return replace(repository, name=file[1]), file[2]
    raise ModelError(f"{name} is not a file. Give a GGUF file's path, or a Hub id and a tag such as owner/name:Q4_K_M.")


def _fetch_gguf(repository: "_Repository", names: list[str]) -> Path:
    """The config is in the file, so even that needs all of it."""
    folder = repository.local_folder() or repository.download([*map(glob.escape, names)], show_progress=True)
    return folder / names[0]


def _download_weights(repository: "_Repository", folder: Path, layouts: tuple[FileLayout, ...]) -> None:
    """Only the first set of files that the repository has: some hold the same weights in several."""
    if not (folder / CONFIG_FILES["hf"]).exists() and MISTRAL_FILES in layouts:
        layouts = (MISTRAL_FILES, *layouts)
    for layout in layouts:
        indexed = sorted(set(read_index(folder, layout).values()))
        for names in filter(None, (indexed, [layout.single])):
            if not all((folder / name).exists() for name in names):
                repository.download([glob.escape(name) for name in names], show_progress=True)
            if any((folder / name).exists() for name in names):
                return
        repository.download([layout.shards], ignored=["*/*", *layout.others], show_progress=True)
        if present_files(folder, layout):
            return


@cache
def _warn_once(message: str) -> None:
    log.warning(message)


@dataclass(frozen=True)
class _Repository:
    """A folder, or an id on the Hub."""

    name: str
    revision: str | None
    download_dir: str | None
    kind: str = "a model"

    def local_folder(self) -> Path | None:
        folder = Path(self.name).expanduser()
        if self.name and folder.is_dir():
            return folder
        if folder.exists() or self.name.startswith((".", "/", "~")) or self.name.count("/") > 1:
            raise ModelError(f"{self.name} is not a folder. Give {self.kind}'s folder, or a Hub id such as owner/name.")
        return None

    def file_names(self) -> list[str]:
        """Offline, those of a repository's that are in the cache."""
        if (folder := self.local_folder()) is None:
            from huggingface_hub import list_repo_files, snapshot_download
            from huggingface_hub.errors import LocalEntryNotFoundError

            try:
                with self.hub_errors():
                    return list_repo_files(self.name, revision=self.revision)
            except ModelError as error:
                try:
                    cached = snapshot_download(
                        self.name,
                        revision=self.revision,
                        cache_dir=self.download_dir,
                        local_files_only=True,
                        allow_patterns=[],
                    )
                except (LocalEntryNotFoundError, ValueError):
                    raise error from None
                folder = Path(cached)
        return [str(path.relative_to(folder)) for pattern in ("*", "*/*") for path in folder.glob(pattern)]

    def download(self, patterns: Sequence[str], ignored: list[str] | None = None, show_progress: bool = False) -> Path:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

        silence = not show_progress and not are_progress_bars_disabled()
        if silence:
            disable_progress_bars()
        try:
            with self.hub_errors():
                return Path(
                    snapshot_download(
                        self.name,
                        revision=self.revision,
                        cache_dir=self.download_dir,
                        allow_patterns=list(patterns),
                        ignore_patterns=ignored,
                    )
                )
        except ModelError as error:
            # Offline, with a cache that another program filled. What reads a missing file will name it.
            if cached := getattr(error.__cause__, "snapshot_path", None):
                _warn_once(_first_line(error.__cause__))
                return Path(cached)
            raise
        finally:
            if silence:
                enable_progress_bars()

    @contextmanager
    def hub_errors(self) -> Iterator[None]:
        from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

        try:
            yield
        except ModelError:
            raise
        except GatedRepoError as error:
            raise ModelError(f"{self.name} is gated. Accept its terms on the Hub, then set HF_TOKEN.") from error
        except RepositoryNotFoundError as error:
            raise ModelError(
                f"{self.name} is neither a folder nor {self.kind} on the Hub that you can read (see HF_TOKEN)."
            ) from error
        except Exception as error:  # The HTTP client's errors share no base class with the Hub's own.
            raise ModelError(f"Could not download {self.name}: {_first_line(error)}") from error


def _first_line(error: BaseException | None) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
