"""Beam search, as a run of jobs of one token each. The prefix cache keeps their shared tokens."""

from dataclasses import dataclass, field, replace

from everyflop.core.errors import RequestError
from everyflop.core.request import EngineInfo, Finish, RequestStart, StepOutput, TokenLogprobs
from everyflop.core.sampling import SamplingParams
from everyflop.frontend.generation import Generation, merge_updates
from everyflop.frontend.job import PLAIN_READING, Job


@dataclass(slots=True)
class _Beam:
    positions: list[TokenLogprobs] = field(default_factory=list)
    logprob: float = 0.0
    finish: Finish = field(default_factory=lambda: Finish("length"))

    @property
    def token_ids(self) -> list[int]:
        return [position.token_id for position in self.positions]


class BeamSearch:
    """Keeps `params.n` beams a prompt, by the model's own logprobs. Nothing is sampled."""

    def __init__(self, job: Job, info: EngineInfo) -> None:
        self._job, self._width, params = job, job.params.n, job.params
        self._ends = dict.fromkeys(() if params.ignore_eos else info.eos_token_ids, Finish("stop"))
        self._ends |= {token: Finish("stop", token) for token in params.stop_token_ids or ()}
        if info.logprobs_mode.endswith("logits"):
            raise RequestError(
                f"Beam search adds logprobs, and logprobs_mode is {info.logprobs_mode}.", "use_beam_search"
            )
        candidates = min(info.vocab_size, max(2 * self._width, params.logprobs or 0))
        self._params = SamplingParams(temperature=0, max_tokens=1, logprobs=candidates, detokenize=False)
        room = [info.max_model_len - len(prompt) for prompt in job.prompts]
        self._longest = [min(tokens, params.max_tokens or tokens) for tokens in room]
        self._live = [[_Beam()] for _ in job.prompts]
        self._ended: list[list[_Beam]] = [[] for _ in job.prompts]

    def next_job(self) -> Job | None:
        job = self._job
        prompts = [job.prompts[index] + beam.token_ids for index, beams in enumerate(self._live) for beam in beams]
        texts: list[str | None] = [None] * len(prompts)
        owners = (index for index, beams in enumerate(self._live) for _ in beams)
        images = {place: job.images[index] for place, index in enumerate(owners) if index in job.images}
        step = Job(prompts, texts, self._params, PLAIN_READING, job.cache_salt, job.priority, images=images)
        return step if prompts else None

    def advance(self, step: Generation) -> None:
        """`step` is what became of `next_job`."""
        if step.error:
            raise step.error
        tables = (update.logprobs[0] for update in merge_updates(step.take_updates()))
        for index, beams in enumerate(self._live):
            self._live[index] = self._grow(index, [(beam, next(tables)) for beam in beams])

    def output(self, generation: Generation) -> StepOutput:
        """The best beams, best first, as if the engine had written them for the generation's requests."""
        output, shown = StepOutput(), self._job.params.logprobs
        for choice in generation.choices:
            beams, request = self._ended[choice.index // self._width], choice.request
            beam = beams[min(request.sample_index, len(beams) - 1)]
            output.request_ids += [request.id] * len(beam.positions)
            output.token_ids += beam.token_ids
            output.started[request.id], output.finished[request.id] = RequestStart(0, 0.0), beam.finish
            if shown is not None:
                output.logprobs[request.id] = [
                    replace(one, top_ids=one.top_ids[:shown], top_logprobs=one.top_logprobs[:shown])
                    for one in beam.positions
                ]
        return output

    def _grow(self, index: int, scored: list[tuple[_Beam, TokenLogprobs]]) -> list[_Beam]:
        candidates = [
            (beam.logprob + logprob, rank, beam, table)
            for beam, table in scored
            for rank, logprob in enumerate(table.top_logprobs)
        ]
        live: list[_Beam] = []
        ended = self._ended[index]
        for total, rank, beam, table in sorted(candidates, key=lambda candidate: -candidate[0]):
            token = table.top_ids[rank]
            if token in self._ends or len(live) < self._width:
                position = replace(table, token_id=token, logprob=table.top_logprobs[rank], rank=rank + 1)
                grown = _Beam([*beam.positions, position], total, self._ends.get(token, beam.finish))
                (ended if token in self._ends else live).append(grown)
        if live and len(live[0].positions) == self._longest[index]:
            ended, live = ended + live, []
        ended = self._ended[index] = sorted(ended, key=lambda beam: -self._score(index, beam))[: self._width]
        if live and len(ended) == self._width:
            # A logprob only falls, so this is the best that any live beam could still reach.
            lengths = len(live[0].positions), self._longest[index]
            if max(self._scaled(index, live[0].logprob, length) for length in lengths) < self._score(index, ended[-1]):
                return []
        return live

    def _score(self, index: int, beam: _Beam) -> float:
        return self._scaled(index, beam.logprob, len(beam.positions) - (beam.finish.reason == "stop"))

    def _scaled(self, index: int, logprob: float, length: int) -> float:
        """As in vLLM, the length counts the prompt and not the end token."""
        return logprob / (len(self._job.prompts[index]) + length) ** (self._job.beam_length_penalty or 0.0)
