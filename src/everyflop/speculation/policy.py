"""Decides how many drafts each sequence verifies, from the acceptance and the step times that it sees.

Drafts make a step longer for the whole batch, so they are taken only when the tokens that they are expected to win
outweigh that. None of this can change an output.
"""

import time
from bisect import bisect_left
from collections import Counter, deque

import numpy as np

from everyflop.core.limits import Limits
from everyflop.core.request_table import Sequence
from everyflop.core.speculation import LONGEST_MATCH, MAX_DRAFT_TOKENS, SpeculationConfig
from everyflop.core.step import REJECTED, Ints, StepPlan, StepResult, bucket_sizes

# Up to about here a step is bound by streaming the weights, and more tokens are nearly free.
FREE_STEP_TOKENS = 128
# The first guesses at what verifying, and each pass of a drafter, add to a plain step's time.
VERIFY_COST, HEAD_PASS_COST, PASS_COSTS = 0.12, 0.07, {"draft_model": 0.2, "dflash": 0.25}
# Plain steps that are timed at a batch size before any has drafts, and after how many with drafts that is done again.
PLAIN_SAMPLES, DRAFTING_PERIOD = 2, 512
LEAST_CHANCE = 0.1
LEARNING_RATE = 0.06
# With no drafts nothing is learned, so old evidence fades and drafting is tried again.
FORGETTING_PERIOD, FORGETTING_RATE = 128, 0.05
_DEPTHS = np.arange(MAX_DRAFT_TOKENS)
_LEVELS = LONGEST_MATCH + 1


class DraftPolicy:
    """A request's evidence is a step old by the time that it is used: it describes the drafts before those planned."""

    def __init__(self, config: SpeculationConfig, limits: Limits) -> None:
        self.counts = {"drafts": 0, "draft_tokens": 0, "accepted_tokens": 0}
        self.accepted_by_position = np.zeros(config.num_speculative_tokens, np.int64)
        self._config, is_learned = config, config.method != "ngram"
        self._pass_cost = PASS_COSTS.get(config.method or "", HEAD_PASS_COST)
        most = config.num_speculative_tokens
        self._caps = sorted({min(cap, most) for cap in ((1, 2, 3, 4, 5, 7, 15) if is_learned else (1, 3, 7, 15))})
        self._drafting_tokens = limits.drafting_tokens
        # With recurrent state, the drafts accepted in the last step come again before the newest token.
        self._repeats = most if limits.states else 0
        # By a count of tokens, and by a depth.
        sizes = bucket_sizes(limits.step_tokens)
        self._buckets = [sizes[bisect_left(sizes, tokens)] for tokens in range(limits.step_tokens + 1)]
        self._passes = [config.passes(depth) for depth in range(most + 1)]
        self._evidence = np.zeros(limits.sequences, np.intp)
        # The chance that a draft is right if those before it are. First drafts have an entry for each level of
        # evidence. Later ones go by that level plus their depth, since each accepted draft lengthens the match.
        self._entry_of = np.arange(_LEVELS)[:, None] + np.where(_DEPTHS == 0, 0, _LEVELS + _DEPTHS)
        matches = np.concatenate([np.arange(_LEVELS), np.arange(_LEVELS + MAX_DRAFT_TOKENS) + 2])
        self._prior = np.full(len(matches), 0.7) if is_learned else (matches + 0.1) / (matches + 5)
        self._chances = self._prior.copy()
        self._tabulate()
        # By the buckets without and with drafts, and the drafter's passes: measured time over the first guess.
        self._corrections: dict[tuple[int, int, int], float] = {}
        self._plain_seconds: dict[int, float] = {}
        self._plain_samples: Counter[int] = Counter()
        self._planned: deque[Ints] = deque()
        self._last_read_at, self._plain_steps, self._drafting_steps = 0.0, 0, 0

    def __call__(self, request_indices: Ints, room: int) -> Ints | None:
        if self._drafting_tokens - room > len(request_indices) * (1 + self._repeats) + FREE_STEP_TOKENS:
            # A long chunk of prompt sets this step's pace.
            return None
        if not self._config.adaptive:
            return np.full(len(request_indices), self._config.num_speculative_tokens, np.int32)
        if self._plain_samples[self._buckets[len(request_indices)]] < PLAIN_SAMPLES:
            return None
        levels = self._evidence[request_indices]
        totals, gains = (np.bincount(levels, minlength=_LEVELS) @ self._yields).reshape(2, -1).tolist()
        sequences, best, best_speed = len(levels), None, 1.0
        for choice, (cap, total, gain) in enumerate(zip(self._caps, totals, gains, strict=True)):
            if total > 0 and (total <= room or choice == 0):
                taken = min(total, room)
                speed = (1 + gain * taken / total / sequences) / self._cost(sequences, sequences + int(taken), cap)
                if speed > best_speed:
                    best, best_speed = choice, speed
        return None if best is None else self._depths[levels, best]

    def launched(self, plan: StepPlan, seated: list[Sequence]) -> None:
        for sequence in seated:
            self._evidence[sequence.request_index] = 0
        if plan.depth:
            self._planned.append(self._evidence[plan.row_requests])

    def update(self, plan: StepPlan, result: StepResult) -> None:
        now = time.perf_counter()
        seconds, self._last_read_at = now - self._last_read_at, now
        sequences, tokens = len(plan.counts), len(plan.token_ids)
        if not plan.depth:
            self._evidence[plan.row_requests] = result.evidence
            if tokens == sequences:
                usual = self._plain_seconds.get(bucket := self._buckets[tokens], seconds)
                self._plain_seconds[bucket] = min(_follow(usual, seconds), 1.25 * seconds)
                self._plain_samples[bucket] += 1
            self._plain_steps += 1
            if self._plain_steps % FORGETTING_PERIOD == 0:
                self._forget()
            return
        self._drafting_steps += 1
        if self._drafting_steps % DRAFTING_PERIOD == 0:
            self._plain_samples.clear()
        first = plan.row_offsets == 0
        self._evidence[plan.row_requests[first]] = result.evidence[first]
        self._learn_chances(plan, self._planned.popleft(), result.token_ids != REJECTED)
        has_no_prompt = tokens <= len(plan.row_requests) + self._repeats * sequences
        if has_no_prompt and (plain := self._plain_seconds.get(self._buckets[sequences])):
            key = self._key(sequences, len(plan.row_requests), plan.depth)
            measured = seconds / plain / self._first_guess(*key)
            self._corrections[key] = _follow(self._corrections.get(key, 1.0), measured, 4 * LEARNING_RATE)

    def _learn_chances(self, plan: StepPlan, levels: Ints, reached: np.ndarray) -> None:
        """Row j + 1 is reached if draft j was right, and draft j is tried if row j is reached."""
        drafts = (plan.row_offsets > 0).nonzero()[0]
        tried = drafts[reached[drafts - 1]]
        entries = self._entry_of[levels[tried], plan.row_offsets[tried] - 1]
        trials, hits = (np.bincount(entries, weights, len(self._chances)) for weights in (None, reached[tried]))
        self._chances += (1 - (1 - LEARNING_RATE) ** trials) * (hits / np.maximum(trials, 1) - self._chances)
        self._tabulate()
        self.counts["drafts"] += int(np.count_nonzero(plan.logit_counts > 1))
        self.counts["draft_tokens"] += len(drafts)
        self.counts["accepted_tokens"] += int(hits.sum())
        self.accepted_by_position += np.bincount(
            plan.row_offsets[tried[reached[tried]]] - 1, minlength=len(self.accepted_by_position)
        )

    def _tabulate(self) -> None:
        """For each level of evidence and each cap: the drafts worth taking, and the tokens that they should win."""
        survival = self._chances[self._entry_of].cumprod(1)
        worth, last = survival > LEAST_CHANCE, np.array(self._caps) - 1
        self._depths = worth.cumsum(1, dtype=np.int32)[:, last]
        self._yields = np.concatenate([self._depths, (survival * worth).cumsum(1)[:, last]], 1)

    def _forget(self) -> None:
        self._chances += FORGETTING_RATE * (self._prior - self._chances)
        self._corrections = {key: value + FORGETTING_RATE * (1 - value) for key, value in self._corrections.items()}
        self._tabulate()

    def _cost(self, sequences: int, tokens: int, depth: int) -> float:
        """A step's time over that of a plain one."""
        key = self._key(sequences, tokens, depth)
        return max(1.0, self._first_guess(*key) * self._corrections.get(key, 1.0))

    def _first_guess(self, plain: int, drafted: int, passes: int) -> float:
        growth = max(drafted, FREE_STEP_TOKENS) / max(plain, FREE_STEP_TOKENS)
        return growth * (1 + VERIFY_COST + self._pass_cost * passes)

    def _key(self, sequences: int, tokens: int, depth: int) -> tuple[int, int, int]:
        return self._buckets[sequences], self._buckets[tokens], self._passes[depth]


def _follow(average: float, value: float, rate: float = LEARNING_RATE) -> float:
    """A moving average that one stall cannot throw far."""
    return average + rate * (min(value, 3 * average) - average)
