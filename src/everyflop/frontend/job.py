"""What the front end makes of a call: token ids for the engine, and how to read what comes back."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from everyflop.core.images import PromptImage
from everyflop.core.kv_transfer import Lease
from everyflop.core.request import Request, TokenRules
from everyflop.core.sampling import SamplingParams
from everyflop.frontend.chat_format import Reading

PLAIN_READING = Reading(None, None, ())


@dataclass(slots=True)
class Job:
    """`params.n` sequences for each prompt. `texts` has the text of each prompt that was not given as token ids."""

    prompts: list[list[int]]
    texts: list[str | None]
    params: SamplingParams
    reading: Reading
    cache_salt: str | None = None
    priority: int = 0
    # The size of the pages in which prompts are cached; 0 if they are not.
    cached_page_size: int = 0
    # If set, a prompt's sequences are its best beams.
    beam_length_penalty: float | None = None
    # One for each prompt, where they are not all read alike.
    readings: list[Reading] | None = None
    # One for each prompt, or none at all.
    rules: list[TokenRules | None] = field(default_factory=list)
    # By a prompt's index, for those that have any.
    images: dict[int, list[PromptImage]] = field(default_factory=dict)
    # Set if the prompts' pages go to another server, or come from one.
    lease: Lease | None = None

    @property
    def sequences(self) -> int:
        return len(self.prompts) * self.params.n

    @property
    def image_bytes(self) -> int:
        """Each sequence takes its own copy of its images to the engine."""
        return self.params.n * sum(len(image.pixels.data) for images in self.images.values() for image in images)

    def reading_of(self, prompt_index: int) -> Reading:
        return self.readings[prompt_index] if self.readings else self.reading

    def requests(self, ids: Iterator[int], adapter: str | None) -> list[Request]:
        """Prompt by prompt. Only a prompt's first sample scores it, so the others can share its pages."""
        first = self.params
        if first.stop or first.structured_outputs or first.bad_words or first.allowed_token_ids:
            first = replace(first, stop=None, structured_outputs=None, bad_words=None, allowed_token_ids=None)
        others = first if first.prompt_logprobs is None else replace(first, prompt_logprobs=None)
        requests = []
        for index, prompt in enumerate(self.prompts):
            rules = self.rules[index] if self.rules else None
            shared = self.cache_salt, self.reading_of(index).grammar, adapter, self.priority, rules
            images = self.images.get(index)
            requests += [
                Request(next(ids), prompt, others if sample else first, sample, *shared, images=images)
                for sample in range(first.n)
            ]
        if self.lease:
            for request in requests:
                request.lease = self.lease
        return requests
