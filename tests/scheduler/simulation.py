"""A pretend model and device, which know only what plans have told them. Any wrong page or state changes the output."""

import zlib

import numpy as np

from everyflop.core.request import EngineInfo
from everyflop.core.speculation import SpeculationConfig
from everyflop.core.step import NO_STATE, ON_DEVICE, REJECTED, StepResult
from everyflop.engine.loop import StepLoop

VOCABULARY, END = 23, 0


def next_token(context, adapter):
    return zlib.crc32(repr((tuple(context), adapter)).encode()) % VOCABULARY


def solo_run(request, max_length):
    tokens = list(request.prompt_token_ids)
    while len(tokens) < min(max_length, len(request.prompt_token_ids) + request.params.max_tokens):
        tokens.append(next_token(tokens, request.adapter))
        if tokens[-1] == END and not request.params.ignore_eos:
            break
    return tokens[len(request.prompt_token_ids) :]


class PretendRunner:
    """Like a deep layer's keys, each place in a page stands for its token and all before it, and for one group.

    `guess(context, adapter)` is its drafter.
    """

    def __init__(self, limits):
        self.limits, self.memory, self.states, self.known, self.adapters = limits, {}, {}, {}, {-1: None}
        self.pages = np.full((limits.groups.count, limits.sequences, -(-limits.max_length // limits.page_size)), -1)
        self.guess = next_token
        self.overlapped_drafts = self.nested_prefixes = 0

    def launch(self, plan, batch):
        assert len(plan.token_ids) <= (self.limits.drafting_tokens if plan.depth else self.limits.step_tokens)
        self.pages.reshape(-1)[plan.page_updates[0]] = plan.page_updates[1]
        self.known |= batch.state_writes or {}
        sequences = [self.resolve(plan, place) for place in range(len(plan.counts))]
        written = {
            self.kv_slot(group, index, position): (group, context[: position + 1], adapter)
            for index, _, first, context, adapter in sequences
            for group in range(self.limits.groups.count)
            for position in range(first, len(context))
        }
        assert len(written) == self.limits.groups.count * len(plan.token_ids)
        self.memory |= written
        for sequence in sequences:
            self.attend(*sequence)
        if plan.shared:
            self.attend_shared(plan.shared, sequences)
        if self.limits.states:
            rows = plan.state_rows.copy()
            for row, (index, first_token, first, _, _) in zip(rows, sequences, strict=True):
                if plan.assumed_lengths is not None and plan.assumed_lengths[first_token]:
                    row[7] = len(self.known[index]) - first
            self.advance_states(rows.tolist(), sequences)
        drawn = [self.verify(*pair) for pair in zip(sequences, plan.logit_counts.tolist(), strict=True)]
        tokens = np.array([token for own in drawn for token in own], np.int32)
        return StepResult(tokens, np.zeros_like(tokens))

    def wait(self, pending):
        return pending

    def resolve(self, plan, place):
        """The request index, its first token in the step, its first position, its context and its adapter."""
        index, first_token = plan.request_indices[place], int(plan.counts[:place].sum())
        own, known = slice(first_token, first_token + plan.counts[place]), self.known[index]
        adapter = self.adapters[-1 if plan.lora_indices is None else plan.lora_indices[place]]
        first = int(plan.first_positions[place])
        assert plan.positions[own].tolist() == list(range(first, first + plan.counts[place]))
        if plan.assumed_lengths is not None and (assumed := plan.assumed_lengths[first_token]):
            self.overlapped_drafts += 1
            first -= 0 if self.limits.states else assumed - len(known)
        context = list(known)
        while len(context) < first + plan.counts[place]:
            context.append(self.guess(context, adapter))
        context = tuple(context[: first + plan.counts[place]])
        given = zip(plan.token_ids[own].tolist(), context[first:], strict=True)
        assert all(token in (ON_DEVICE, true) for token, true in given)
        return index, first_token, first, context, adapter

    def kv_slot(self, group, index, position):
        page = self.pages[group, index, position // self.limits.page_size]
        assert page >= 0
        return page * self.limits.page_size + position % self.limits.page_size

    def attend(self, index, first_token, first, context, adapter):
        groups = self.limits.groups
        for group in range(groups.count):
            for position in range(0 if group < groups.full else max(0, first - groups.window + 1), len(context)):
                assert self.memory[self.kv_slot(group, index, position)] == (group, context[: position + 1], adapter)

    def attend_shared(self, shared, sequences):
        """A run is read through the pages of its first member. Runs must cover just what each sequence skips."""
        covered = [0] * len(sequences)
        runs = np.split(shared.members, shared.sizes.cumsum()[:-1])
        for members, begin, end in zip(runs, shared.begins, shared.ends, strict=True):
            self.nested_prefixes += begin > 0
            for member in members:
                _, _, first, context, adapter = sequences[member]
                assert covered[member] == begin < end <= first
                covered[member] = end
                for position in range(begin, end):
                    kv_slot = self.kv_slot(0, sequences[members[0]][0], position)
                    assert self.memory[kv_slot] == (0, context[: position + 1], adapter)
        assert covered == shared.skips.tolist()

    def advance_states(self, rows, sequences):
        """Rows run side by side, so none may touch an entry that another writes."""
        written = [entry for row in rows for entry in row[4:9:2] if entry != NO_STATE]
        assert len(set(written)) == len(written) and max(written) < self.limits.states
        for row, (_, first_token, first, context, adapter) in zip(rows, sequences, strict=True):
            source, ends, destinations = row[2], row[3:9:2], row[4:9:2]
            assert row[:2] == [first_token, len(context) - first]
            assert 0 <= ends[0] <= ends[1] <= ends[2] <= row[1]
            assert source in destinations or source not in written
            assert self.states[source] == (context[:first], adapter) if first else source == NO_STATE
            for end, entry in zip(ends, destinations, strict=True):
                self.states[entry] = context[: first + end], adapter

    def verify(self, sequence, rows):
        index, _, first, context, adapter = sequence
        known, drawn = self.known[index], []
        assert not rows or first < len(known) <= len(context) + 1 - rows
        assert not rows or self.limits.states or len(known) == len(context) + 1 - rows
        while len(drawn) < rows and tuple(known) == context[: len(known)]:
            drawn.append(next_token(known, adapter))
            known.append(drawn[-1])
        return drawn + [REJECTED] * (rows - len(drawn))

    # What the loop asks of the settings' writer and of the adapters' library.
    def state_writes(self, seated):
        return {sequence.request_index: list(sequence.request.prompt_token_ids) for sequence in seated}

    def place(self, placements):
        self.adapters |= placements

    check = hold = release = staticmethod(lambda key: None)


class Simulation:
    """The engine's own step loop, on a pretend runner."""

    def __init__(self, limits, overlap=True):
        self.limits, self.runner = limits, (runner := PretendRunner(limits))
        sizes = limits.max_length, limits.sequences, limits.page_size, limits.pages
        info = EngineInfo("", "", "", VOCABULARY, *sizes, (END,), False)
        speculation = SpeculationConfig() if limits.drafting_tokens else None
        self.loop = StepLoop(runner, limits, info, runner, runner, overlap=overlap, speculation=speculation)
        self.scheduler = self.loop.scheduler
        self.written, self.cached, self.finished = {}, {}, []
        self.most_held = 0

    def add(self, request):
        self.loop.add(request)
        self.written[request.id] = []

    def step(self):
        open_before = set(self.scheduler.sequences)
        output = self.loop.step()
        self.most_held = max(self.most_held, self.limits.pages - self.scheduler.cache.pool.available)
        for key, token in zip(output.request_ids, output.token_ids, strict=True):
            assert key in open_before
            self.written[key].append(token)
        self.cached |= {key: start.cached_tokens for key, start in output.started.items()}
        self.finished += output.finished
        self.loop.audit()

    def run(self, *requests):
        """Returns how many tokens each found in the cache."""
        for request in requests:
            self.add(request)
        for _ in range(5000):
            if self.loop.has_work:
                self.step()
        for request in requests:
            assert self.written[request.id] == solo_run(request, self.limits.max_length)
        return [self.cached[request.id] for request in requests]
