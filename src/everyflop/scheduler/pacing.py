"""Spreads a backlog's prompts over the steps that decode, where their arithmetic hides behind reading the KV cache.

At full budget, equal requests move in waves: a burst of prefill, then steps that only decode. A backlog that the cache
cannot hold at once has to wait in any case, so a smaller budget costs it little and ends it sooner.
"""

from everyflop.core.limits import Limits

# Of the steady state's tokens a step. A backlog ends in steps with no prompts, so it gains from starting them later.
STEADY_SHARE = 0.75
LEAST_PROMPT_TOKENS = 128


def paced_budget(limits: Limits, sequences: int, running: int, prompt: int, output: int) -> int:
    """A step's tokens, for a backlog of requests like the next one. `sequences` counts those that wait too."""
    costs, pool_tokens = limits.overlap, limits.pages * limits.page_size
    if costs is None or sequences <= min(limits.sequences, pool_tokens / (prompt + output)):
        return limits.step_tokens
    context = prompt + output / 2
    resident = min(limits.sequences, pool_tokens / context)
    least = max(STEADY_SHARE * resident * (1 + prompt / output), running + LEAST_PROMPT_TOKENS)
    budget = next((size for size in costs.sizes if size >= least), None)
    if budget and costs.choose(budget, resident * context, (budget - resident) * prompt / 2):
        return budget
    return limits.step_tokens
