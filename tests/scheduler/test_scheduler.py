import itertools
import random
from dataclasses import replace

import numpy as np
import pytest

from everyflop.core.groups import LayerGroups
from everyflop.core.limits import Limits
from everyflop.core.request import Request
from everyflop.core.sampling import SamplingParams
from everyflop.kv_cache import page_tables
from everyflop.scheduler import shared_prefixes
from everyflop.speculation.policy import DraftPolicy
from tests.scheduler.simulation import VOCABULARY, Simulation, next_token, solo_run

_ids = itertools.count()


@pytest.fixture(autouse=True)
def short_prompt_tail(monkeypatch):
    monkeypatch.setattr(page_tables, "PROMPT_TAIL_TOKENS", 8)


@pytest.fixture(autouse=True)
def short_shared_prefixes(monkeypatch):
    for name in ("SHARED_GRAIN", "MIN_SHARED_KEYS", "MIN_SAVED_KEYS"):
        monkeypatch.setattr(shared_prefixes, name, 8)
    monkeypatch.setattr(shared_prefixes, "MEMBER_COST_KEYS", 0)


def text(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def request(prompt, max_tokens=1):
    return Request(next(_ids), prompt, SamplingParams(max_tokens=max_tokens, ignore_eos=True))


class Mirror:
    """Rebuilds what can be found from a listener's events, as a router does."""

    def __init__(self, page_size):
        self.page_size, self.keys, self.contents = page_size, set(), {}

    def stored(self, keys, parent_key, token_ids, request, first):
        assert not self.keys & set(keys) and len(token_ids) == len(keys) * self.page_size
        self.keys.update(keys)
        context = self.contents[parent_key] if parent_key else (request.adapter,)
        for index, key in enumerate(keys):
            context += tuple(token_ids[index * self.page_size : (index + 1) * self.page_size])
            assert self.contents.setdefault(key, context) == context
        assert context[1:][: len(request.prompt_token_ids)] == tuple(request.prompt_token_ids[: len(context) - 1])

    def removed(self, keys):
        assert self.keys >= set(keys)
        self.keys.difference_update(keys)

    def cleared(self):
        self.keys.clear()


def random_limits(rng, kind):
    page_size, max_length, sequences, budget = (
        rng.choice([1, 4, 8]),
        48,
        rng.choice([1, 3, 8]),
        rng.choice([8, 20, 100]),
    )
    groups = LayerGroups()
    if "window" in kind:
        groups = LayerGroups(rng.choice([0, 1, 1]), rng.choice([1, 3]), rng.choice([2, 5, 8, 9, 17]))
    pages = rng.choice([1, 1, 2, 6]) * groups.most_pages(max_length, budget, page_size)
    caching = rng.random() < 0.8
    states = sequences + rng.choice([int(caching), 3, 40]) if "state" in kind else 0
    drafting = 0 if "turns" in kind else rng.choice([0, 6, budget, budget])
    sizes = sequences, budget, max_length, pages, page_size
    return Limits(*sizes, caching, None, 2, groups, states, "turns" in kind, drafting, rng.random() < 0.3)


def run_random_traffic(kind, seed, monkeypatch):
    rng = random.Random(f"{kind}{seed}")
    limits = random_limits(rng, kind)
    simulation, mirror = Simulation(limits, overlap=rng.random() < 0.8), Mirror(limits.page_size)
    scheduler = simulation.scheduler
    scheduler.cache.pages.listener = mirror

    stems = [rng.choices(range(VOCABULARY), k=40) for _ in range(2)]
    arrivals, expected, aborted = [], {}, set()
    for index in range(20):
        params = SamplingParams(max_tokens=rng.randint(1, 40), ignore_eos=rng.random() < 0.6)
        prompt = rng.choice(stems)[: rng.randint(0, 40)] + rng.choices(range(VOCABULARY), k=rng.randint(1, 3))
        arrivals.append(Request(index, prompt, params, adapter=rng.choice([None, None, None, None, "a", "b", "c"])))
        arrivals[-1].priority = rng.randint(-1, 1)
        expected[index] = solo_run(arrivals[-1], limits.max_length)
        # Later prompts continue earlier answers, as in a chat.
        stems.append(prompt + expected[index])

    def guess(context, adapter):
        return next_token(context, adapter) if rng.random() < 0.8 else 1

    def draft_counts(policy, request_indices, room):
        return np.array([rng.randint(0, 4) for _ in request_indices]) if rng.random() < drafting else None

    drafting, simulation.runner.guess = rng.choice([0.2, 0.8, 1]), guess
    monkeypatch.setattr(DraftPolicy, "__call__", draft_counts)
    for _ in range(5000):
        while arrivals and rng.random() < 0.3:
            simulation.add(arrivals.pop(0))
        if scheduler.sequences and rng.random() < 0.02:
            aborted.add(key := rng.choice(list(scheduler.sequences)))
            simulation.loop.abort(key)
        if rng.random() < 0.01:
            scheduler.cache.forget_prefixes()
        simulation.step()
        if not arrivals and not simulation.loop.has_work:
            break

    finished = set(simulation.finished)
    assert finished | aborted == expected.keys()
    assert {key: simulation.written[key] for key in finished} == {key: expected[key] for key in finished}
    assert scheduler.schedule() is None
    assert scheduler.cache.pool.available == limits.pages
    assert not scheduler.cache.states or scheduler.cache.states.pool.available == limits.states
    assert not scheduler.adapters.in_use
    assert mirror.keys == {key for key in mirror.contents if key in scheduler.cache.pool}
    return simulation.runner.overlapped_drafts


KINDS = ["dense", "window", "state", "window and state", "window, state and turns"]


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize("kind", KINDS)
def test_arrivals_aborts_drafts_and_preemption_change_no_output_and_leak_nothing(kind, seed, monkeypatch):
    run_random_traffic(kind, seed, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_much_more_random_traffic(kind, monkeypatch):
    overlapped_drafts = sum(run_random_traffic(kind, seed, monkeypatch) for seed in range(15, 115))
    assert overlapped_drafts > 100 or "turns" in kind


@pytest.mark.parametrize(("by_priority", "order"), [(False, [0, 1, 2, 3]), (True, [2, 1, 3, 0])])
def test_priority_decides_who_starts_first_only_under_its_policy(by_priority, order):
    simulation = Simulation(Limits(1, 16, 64, 50, 4, by_priority=by_priority))
    requests = [replace(request(text(9, seed), 3), priority=level) for seed, level in enumerate([5, 0, -2, 0])]
    simulation.run(*requests)
    assert simulation.finished == [requests[index].id for index in order]


def test_requests_that_just_fill_the_pool_all_run_at_once():
    simulation = Simulation(Limits(256, 1500, 32, 256 * 8, 4))
    for seed in range(256):
        simulation.add(request(text(16, seed), 16))
    for _ in range(3):
        simulation.step()
    assert len(simulation.scheduler.running) == 256
    simulation.run()
    assert simulation.scheduler.preemptions == 0


def test_the_sequence_of_the_worst_priority_is_preempted_first():
    simulation = Simulation(Limits(2, 16, 48, 12, 4, by_priority=True))
    simulation.add(early := replace(request(text(8), 40), priority=1))
    simulation.step()
    simulation.run(urgent := request(text(8, 1), 40))
    assert simulation.scheduler.preemptions > 0 and simulation.finished == [urgent.id, early.id]


def test_nested_prefixes_are_found_among_unrelated_requests_and_not_sought_once_they_end(monkeypatch):
    simulation, system, other = Simulation(Limits(8, 400, 64, 200, 4)), text(17), text(26, 1)
    document = system + text(25, 2)
    prompts = [document, other, text(30, 3), system, document + text(9, 4), other + text(9, 5), document]
    for prompt in prompts:
        simulation.add(request(prompt, 4 if prompt is not prompts[2] else 20))
    plans = []
    monkeypatch.setattr(simulation.loop, "_on_launch", plans.append)
    simulation.run()
    shared = plans[1].shared
    assert shared.skips.tolist() == [40, 24, 0, 16, 40, 24, 40]
    assert sorted(zip(shared.begins, shared.ends, shared.sizes, strict=True)) == [(0, 16, 4), (0, 24, 2), (16, 40, 3)]
    assert plans[-1].shared is None and not simulation.scheduler._prefixes.may_share


def test_window_groups_hold_only_the_window_and_the_chunk():
    simulation = Simulation(Limits(1, 8, 200, 500, 4, groups=LayerGroups(0, 2, 12)))
    simulation.run(request(text(100), 100))
    # 11 earlier tokens and a chunk of 8 lie on five pages.
    assert simulation.most_held == 2 * 5


def test_a_hit_falls_back_to_where_the_window_is_still_cached():
    simulation = Simulation(Limits(1, 64, 64, 200, 4, groups=LayerGroups(1, 2, 8)))
    assert simulation.run(request(text(41)), request(text(41))) == [0, 40]
    simulation.add(probe := request(text(41)))
    paged = simulation.scheduler.cache.pages
    keys = paged.prefix_keys(simulation.scheduler.sequences[probe.id], 40, 0)
    paged.pool.discard(keys[2] + bytes([1]))
    paged.pool.discard(keys[8] + bytes([2]))
    assert list(paged.cached_ends(keys)) == [8, 7, 6, 5, 2, 1, 0]
    simulation.run()
    assert simulation.cached[probe.id] == 32


def test_window_pages_do_not_crowd_earlier_prompts_out_of_the_cache():
    # Each prompt has 25 pages in each of five groups.
    simulation = Simulation(Limits(1, 16, 128, 300, 4, groups=LayerGroups(1, 4, 8)))
    simulation.run(*(request(text(100, seed)) for seed in range(4)))
    assert simulation.run(request(text(100, 0)), request(text(94, 1) + text(6, 9))) == [96, 92]
    assert simulation.run(*(request(text(50, 3) + text(50, seed)) for seed in (5, 6))) == [0, 48]


def test_state_is_found_after_a_prompt_an_answer_and_where_two_prompts_part():
    simulation = Simulation(Limits(1, 100, 100, 200, 4, states=8))
    first = request(text(30), 21)
    assert simulation.run(first, request(text(30))) == [0, 28]
    assert simulation.run(request(text(30) + simulation.written[first.id] + text(5))) == [48]
    assert simulation.run(*(request(text(17) + text(20, seed)) for seed in (1, 2, 3))) == [0, 16, 16]


def test_a_long_answer_keeps_one_snapshot():
    simulation = Simulation(Limits(1, 100, 100, 200, 4, states=4))
    simulation.run(request(text(10)), request(text(3, 1), 90))
    assert simulation.scheduler.cache.states.pool.cached_count == 2
    assert simulation.run(request(text(10))) == [8]


def test_samples_of_one_long_prompt_wait_a_step_for_its_state():
    simulation = Simulation(Limits(4, 200, 100, 200, 4, states=8))
    assert simulation.run(*(request(text(50), 5) for _ in range(4))) == [0, 48, 48, 48]
