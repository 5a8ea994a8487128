"""Drives the scheduler with a pretend model that reads its whole context back through the page table."""

import random
import zlib

import numpy as np
import pytest

from everyflop.core.request import EngineInfo, Request, StepOutput
from everyflop.core.sampling import SamplingParams
from everyflop.core.step import StepResult
from everyflop.engine.commit import Committer
from everyflop.engine.sampling import SamplingState
from everyflop.scheduler.scheduler import Limits, Scheduler

VOCABULARY, END = 23, 0


def next_token(context, adapter):
    return zlib.crc32(repr((context, adapter)).encode()) % VOCABULARY


def solo_run(request, max_length):
    tokens = list(request.prompt_token_ids)
    while len(tokens) < min(max_length, len(request.prompt_token_ids) + request.params.max_tokens):
        tokens.append(next_token(tokens, request.adapter))
        if tokens[-1] == END and not request.params.ignore_eos:
            break
    return tokens[len(request.prompt_token_ids) :]


class Device:
    """Knows only what plans have told it. A wrong, stale or shared page changes every later token."""

    def __init__(self, limits):
        self.page_size, self.memory, self.last, self.adapters = limits.page_size, {}, {}, {-1: None}
        self.pages = np.full((limits.slots, -(-limits.max_length // limits.page_size)), -1)

    def forward(self, plan):
        self.pages.reshape(-1)[plan.page_updates[0]] = plan.page_updates[1]
        slots = [-1] * len(plan.slots) if plan.adapter_slots is None else plan.adapter_slots
        adapters = [self.adapters[slot] for slot in np.repeat(slots, plan.counts)]
        assert len(set(plan.cache_slots)) == len(plan.cache_slots)
        for token, place, adapter in zip(plan.token_ids.tolist(), plan.cache_slots, adapters, strict=True):
            self.memory[place] = self.last[-1 - token] if token < 0 else token, adapter
        self.rows = list(zip(np.repeat(plan.slots, plan.counts), plan.rotation_rows, strict=True))

    def sample(self, plan):
        tokens = []
        for slot, position in (self.rows[row] for row in plan.token_rows):
            places = np.arange(position + 1)
            stored = self.pages[slot, places // self.page_size] * self.page_size + places % self.page_size
            context, adapters = zip(*(self.memory[place] for place in stored), strict=True)
            (adapter,) = set(adapters)
            tokens.append(next_token(list(context), adapter))
            self.last[slot] = tokens[-1]
        return StepResult(np.array(tokens, np.int32), None, [])


@pytest.mark.parametrize("seed", range(40))
def test_arrivals_aborts_drafts_and_preemption_change_no_output_and_leak_nothing(seed):
    rng = random.Random(seed)
    page_size, max_length = rng.choice([1, 4, 8]), 48
    slots, budget, pages = rng.choice([1, 3, 8]), rng.choice([8, 20, 100]), rng.choice([1, 1, 2, 6]) * 48 // page_size
    limits = Limits(slots, budget, max_length, pages, page_size, rng.random() < 0.8, adapters=2)
    scheduler, device = Scheduler(limits), Device(limits)
    info = EngineInfo("", "", "", VOCABULARY, max_length, slots, page_size, pages, (END,), False)
    sampling = SamplingState(scheduler.table, info, 0, None)
    committer = Committer(scheduler.table, sampling, VOCABULARY, (END,))

    stems = [rng.choices(range(VOCABULARY), k=40) for _ in range(2)]
    arrivals = []
    for index in range(25):
        params = SamplingParams(max_tokens=rng.randint(1, 40), ignore_eos=rng.random() < 0.6)
        prompt = rng.choice(stems)[: rng.randint(0, 30)] + rng.choices(range(VOCABULARY), k=rng.randint(1, 3))
        arrivals.append(Request(index, prompt, params, adapter=rng.choice([None, None, None, "a", "b", "c"])))
    expected = {request.id: solo_run(request, max_length) for request in arrivals}
    written, finished, aborted, in_flight = {key: [] for key in expected}, set(), set(), []

    def collect():
        while in_flight:
            committer.commit(*in_flight.pop(), output := StepOutput())
            for key, token in zip(output.request_ids, output.token_ids, strict=True):
                assert key not in finished | aborted
                written[key].append(token)
            for key in output.finished:
                scheduler.remove(key)
                finished.add(key)

    def guess(slot):
        key = scheduler.table.sequences[slot].request.id
        ahead = expected[key][len(written[key]) :][:4]
        return np.array([token if rng.random() < 0.8 else 1 for token in ahead], np.int32)

    for _ in range(5000):
        while arrivals and rng.random() < 0.3:
            scheduler.add(arrivals.pop())
        if scheduler.sequences and rng.random() < 0.02:
            aborted.add(key := rng.choice(list(scheduler.sequences)))
            scheduler.remove(key)
        if rng.random() < 0.01:
            scheduler.memory.pool.forget_prefixes()
        drafts = {}
        if rng.random() < 0.2:
            collect()
            drafts = {slot: guess(slot) for slot in scheduler.running.tolist()}
        plan = scheduler.schedule(drafts)
        if plan is not None:
            assert len(plan.token_ids) <= budget
            device.adapters |= scheduler.adapters.take_placements()
            device.forward(plan)
        collect()
        if plan is not None:
            draws = sampling.plan(plan)
            in_flight.append((draws, device.sample(draws.plan)))
        if drafts:
            collect()
        scheduler.audit()
        if not arrivals and not scheduler.sequences:
            break

    assert finished | aborted == expected.keys()
    assert {key: written[key] for key in finished} == {key: expected[key] for key in finished}
    assert scheduler.memory.pool.available == pages
    assert not scheduler.adapters.in_use
