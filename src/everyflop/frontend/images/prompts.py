"""A prompt with images, as token ids and the runs of them that take each image's embeddings."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import count, groupby
from pathlib import Path
from typing import Any, NamedTuple

from everyflop.core.errors import ContextLengthError, ModelError, RequestError
from everyflop.core.images import PromptImage
from everyflop.frontend.config import FrontendConfig
from everyflop.frontend.images.parts import ImagePrompt, ImageSource
from everyflop.frontend.images.processors import Processor, ProcessorFiles
from everyflop.frontend.images.reader import ImageCache, ImageReader, ReadImage
from everyflop.frontend.templates.image_marks import MARK, mark
from everyflop.frontend.tokenizer import Tokenizer


class Encoded(NamedTuple):
    token_ids: list[int]
    images: list[PromptImage]

    def cut_to(self, kept: int, side: str, opening: int) -> "Encoded":
        """At most `kept` tokens, of which the first `opening` stay if the left is cut. No image is left in part."""
        token_ids, images = self
        if len(token_ids) <= kept:
            return self
        start, end = (0, kept) if side == "right" else (len(token_ids) - kept + opening, len(token_ids))
        for image in images:
            first, last = image.spans[0][0], sum(image.spans[-1])
            start, end = last if first < start < last else start, first if first < end < last else end
        head = token_ids[:opening] if start else []
        shift = start - len(head)
        inside = (image for image in images if start <= image.spans[0][0] < end)
        moved = [PromptImage(image.pixels, [(at - shift, length) for at, length in image.spans]) for image in inside]
        return Encoded(head + token_ids[start:end], moved)


class ImagePrompts:
    """One model's. `overrides` are a call's own `mm_processor_kwargs`."""

    def __init__(self, folder: Path, config: FrontendConfig, tokenizer: Tokenizer | None) -> None:
        self._files, self._config, self._tokenizer = ProcessorFiles(folder), config, tokenizer
        self._cache = ImageCache(config.mm_processor_cache_gb * 2**30)
        self.processor = self._files.processor(config.mm_processor_kwargs)

    def written(self, text: str | list[int], sources: Sequence[ImageSource]) -> ImagePrompt:
        """For a caller who wrote the placeholders."""
        if not isinstance(text, str):
            self._check_count(text.count(self._token_id(self.processor.placeholder)), sources)
            return ImagePrompt(text, sources)
        first, *rest = text.split(self.processor.placeholder)
        self._check_count(len(rest), sources)
        return ImagePrompt(first + "".join(mark(index, True) + piece for index, piece in enumerate(rest)), sources)

    def shown(self, prompt: ImagePrompt) -> str | None:
        """The text, with one placeholder for each image."""
        if not isinstance(prompt.text, str):
            return None
        return MARK.sub(lambda found: self._framed(self.processor.placeholder, found[2]), prompt.text)

    def encode(
        self,
        prompt: ImagePrompt,
        encode_text: Callable[[str], list[int]],
        limit: int,
        overrides: Mapping[str, Any] | None = None,
        cut_side: str | None = None,
    ) -> Encoded:
        """Reading stops once the images pass `limit` tokens. Then it leaves out the `cut_side`'s, or raises."""
        if not isinstance(prompt.text, str):
            return self._from_ids(prompt.text, self._read(prompt.sources, overrides, limit, cut_side))
        parts, token = MARK.split(prompt.text), self.processor.token
        sources = [prompt.sources[int(index)] for index in parts[1::3]]
        images = self._read(sources, overrides, limit, cut_side)
        # Each run is tokenised as one token. The user's own text may spell that token too, and takes no embedding.
        texts, seen = [parts[0]], parts[0].count(token)
        runs: dict[int, tuple[int, int]] = {}
        for number, (image, kind, after) in enumerate(zip(images, parts[2::3], parts[3::3], strict=True)):
            if image is not None:
                lengths = [piece for piece in image.pieces if isinstance(piece, int)]
                runs |= {place: (number, length) for place, length in zip(count(seen), lengths)}
                seen += len(lengths)
                texts.append(self._framed("".join(p if isinstance(p, str) else token for p in image.pieces), kind))
            texts.append(after)
            seen += after.count(token)
        token_ids, token_id = encode_text("".join(texts)), self._token_id(token)
        if token_ids.count(token_id) != seen:
            raise ModelError(f"The tokenizer does not keep {token} as one token, so it cannot spell images.")
        places = count()
        return self._laid_out((runs.get(next(places), id_) if id_ == token_id else id_ for id_ in token_ids), images)

    def _from_ids(self, token_ids: list[int], images: list[ReadImage | None]) -> Encoded:
        placeholder_id, numbers = self._token_id(self.processor.placeholder), count()

        def spelled(number: int) -> Iterator[int | tuple[int, int]]:
            image = images[number]
            for is_text, pieces in groupby(image.pieces if image else (), lambda piece: isinstance(piece, str)):
                if not is_text:
                    yield from ((number, int(length)) for length in pieces)
                elif self._tokenizer is None:
                    raise RequestError("This model's images need a tokenizer, and none was loaded.", "prompt")
                else:
                    yield from self._tokenizer.encode("".join(map(str, pieces)), add_special_tokens=False)

        items = (item for id_ in token_ids for item in (spelled(next(numbers)) if id_ == placeholder_id else [id_]))
        return self._laid_out(items, images)

    def _laid_out(self, items: Iterable[int | tuple[int, int]], images: list[ReadImage | None]) -> Encoded:
        """An item is a token id, or a run as its image's number and its length."""
        token_ids, token_id = list[int](), self._token_id(self.processor.token)
        placed = {number: PromptImage(image.pixels, []) for number, image in enumerate(images) if image}
        for item in items:
            if isinstance(item, tuple):
                placed[item[0]].spans.append((len(token_ids), item[1]))
                token_ids += [token_id] * item[1]
            else:
                token_ids.append(item)
        return Encoded(token_ids, list(placed.values()))

    def _read(
        self, sources: Sequence[ImageSource], overrides: Mapping[str, Any] | None, limit: int, cut_side: str | None
    ) -> list[ReadImage | None]:
        reader = ImageReader(self._processor_with(overrides), self._config, self._cache)
        images: list[ReadImage | None] = [None] * len(sources)
        order, tokens = range(len(sources)), 0
        for done, number in enumerate(reversed(order) if cut_side == "left" else order):
            if tokens > limit and cut_side:
                break
            if tokens > limit:
                raise ContextLengthError(tokens * len(sources) // done, limit, exact=False)
            images[number] = image = reader.read(sources[number])
            tokens += image.tokens
        return images

    def _processor_with(self, overrides: Mapping[str, Any] | None) -> Processor:
        return self._files.processor({**self._config.mm_processor_kwargs, **overrides}) if overrides else self.processor

    def _framed(self, text: str, kind: str) -> str:
        return self.processor.frame.format(text) if kind == "x" else text

    def _token_id(self, token: str) -> int:
        config = self._files.config
        own = config.get("image_token_id", config.get("image_token_index")) if token == self.processor.token else None
        token_id = self._tokenizer.added_tokens.get(token) if self._tokenizer else own
        if token_id is None:
            raise RequestError(f"Images here need the token {token}, which the tokenizer does not have.", "prompt")
        return token_id

    def _check_count(self, placeholders: int, sources: Sequence[ImageSource]) -> None:
        if placeholders != len(sources):
            raise RequestError(
                f"The prompt has {self.processor.placeholder} {placeholders:,} times, and multi_modal_data has "
                f"{len(sources):,} images. Write it once for each.",
                "multi_modal_data",
            )
