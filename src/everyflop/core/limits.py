"""The sizes that the scheduler works within."""

from dataclasses import dataclass, field

from everyflop.core.groups import LayerGroups
from everyflop.core.image_steps import ImageLimits
from everyflop.core.overlap import OverlapCosts


@dataclass(frozen=True)
class Limits:
    """The pool holds at least one sequence of `max_length`. Past `rope_switch`, a sequence is computed afresh."""

    sequences: int
    step_tokens: int
    max_length: int
    pages: int
    page_size: int
    prefix_caching: bool = True
    rope_switch: int | None = None
    adapters: int = 0
    groups: LayerGroups = field(default_factory=LayerGroups)
    # Entries of recurrent state, if the model has any: one a sequence, and with prefix caching at least one more.
    states: int = 0
    # For a pipeline whose steps overlap: no step waits for a token of the one before, unless one sequence runs alone.
    take_turns: bool = False
    # The most tokens in a step that has drafts.
    drafting_tokens: int = 0
    # Whether the drafter pairs each token with the one after it.
    looks_ahead: bool = False
    by_priority: bool = False
    images: ImageLimits | None = None
    # Pages have keys, so that they can move between engines, but no two requests share any.
    private_prefixes: bool = False
    # Set where large steps can run as two halves out of phase.
    overlap: OverlapCosts | None = None
