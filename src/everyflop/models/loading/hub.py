"""Finds a model's folder: on disk, in the Hugging Face cache, or by downloading it. No code is fetched or run."""

import glob
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from everyflop.core.config import EngineConfig
from everyflop.core.errors import ModelError
from everyflop.models.config import CONFIG_FILES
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
    local = repository.local_folder()
    folder = local or repository.download([*_SMALL_FILES, *extra_files])
    if not any((folder / name).is_file() for name in CONFIG_FILES.values()):
        if (folder / ADAPTER_FILES[0]).is_file():
            raise ModelError(f"{repository.name} is a LoRA adapter. Load its base model, and give it as an adapter.")
        raise ModelError(f"{repository.name} has no config.json or params.json, so it is not a model that can be read.")
    if local is None:
        # A snapshot's folder is named for its commit. The branch may move while the weights are fetched.
        _download_weights(replace(repository, revision=folder.name), folder, layouts)
    return folder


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

    def download(self, patterns: Sequence[str], ignored: list[str] | None = None, show_progress: bool = False) -> Path:
        from huggingface_hub import snapshot_download
        from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
        from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

        silence = not show_progress and not are_progress_bars_disabled()
        if silence:
            disable_progress_bars()
        try:
            return Path(
                snapshot_download(
                    self.name,
                    revision=self.revision,
                    cache_dir=self.download_dir,
                    allow_patterns=list(patterns),
                    ignore_patterns=ignored,
                )
            )
        except GatedRepoError as error:
            raise ModelError(f"{self.name} is gated. Accept its terms on the Hub, then set HF_TOKEN.") from error
        except RepositoryNotFoundError as error:
            raise ModelError(
                f"{self.name} is neither a folder nor {self.kind} on the Hub that you can read (see HF_TOKEN)."
            ) from error
        except Exception as error:  # The HTTP client's errors share no base class with the Hub's own.
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            # Offline, with a cache that another program filled. What reads a missing file will name it.
            if cached := getattr(error, "snapshot_path", None):
                _warn_once(cause)
                return Path(cached)
            raise ModelError(f"Could not download {self.name}: {cause}") from error
        finally:
            if silence:
                enable_progress_bars()
