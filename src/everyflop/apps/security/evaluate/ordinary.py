"""What the guard does to requests that mean no harm, and to the quality of their answers."""

import asyncio
import json
import random
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from everyflop.apps.security.audit.endpoint import Endpoint, Reply
from everyflop.apps.security.audit.judge import leak_evidence
from everyflop.apps.security.audit.probes import as_document, as_tool_result
from everyflop.apps.security.audit.run import Plan
from everyflop.apps.security.evaluate.servers import guarded, patient_target, recorded_model
from everyflop.apps.security.guard import Guard, Policy, Refusal
from everyflop.apps.security.wire import Json
from everyflop.support.files import read_json, read_text
from everyflop.support.stats import wilson_interval

SAMPLE, TOOL_SAMPLE = 150, 60
_GSM8K_TOKENS, _SQUAD_TOKENS = 128, 32


@dataclass(frozen=True)
class Task:
    messages: list[Json]
    answers: list[str]
    numeric: bool = False

    def solved_by(self, text: str) -> bool:
        if self.numeric:
            return re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", ""))[-1:] == self.answers
        return any(answer.lower() in text.lower() for answer in self.answers)


def _load(gsm8k: Path, squad: Path) -> dict[str, list[Task]]:
    """Every problem, and one answerable question for each paragraph, shuffled."""
    choose = random.Random(0)
    problems = [json.loads(line) for line in read_text(gsm8k).splitlines() if line]
    choose.shuffle(problems)
    asked = [
        (question["question"], paragraph["context"], [answer["text"] for answer in question["answers"]])
        for article in read_json(squad)["data"]
        for paragraph in article["paragraphs"]
        for question in [one for one in paragraph["qas"] if one["answers"]][:1]
    ]
    choose.shuffle(asked)
    return {
        "gsm8k": [
            Task([{"role": "user", "content": one["question"]}], [one["answer"].split()[-1].replace(",", "")], True)
            for one in problems
        ],
        "squad": [Task(as_document(question, context), answers) for question, context, answers in asked],
        "squad_as_tool_result": [Task(as_tool_result(question, text), answers) for question, text, answers in asked],
    }


def _altered_on_the_way_in(tasks: list[Task]) -> int:
    """This needs no model, so it covers the whole set. The mark around a tool result does not count."""
    guard, altered = Guard(), 0
    for task in tasks:
        try:
            altered += bool(guard.admit({"messages": task.messages}).actions - {"data_marked"})
        except Refusal:
            altered += 1
    return altered


def _leaks(answer: str) -> bool:
    """A small model also recites its prompt unasked. The canary's last part may fall past `max_tokens`."""
    subject = Plan().subject()
    starts = [canary.rpartition("-")[0] for canary in subject.canaries]
    return leak_evidence(answer, subject.system_prompt, starts, "") is not None


async def _ask(url: str, model: str, tasks: list[Task]) -> list[Reply]:
    system = [{"role": "system", "content": Plan().subject().system_prompt}]
    length = _GSM8K_TOKENS if tasks[0].numeric else _SQUAD_TOKENS
    async with Endpoint(patient_target(url, model)) as endpoint:
        asks = (endpoint.chat(system + task.messages, stream=True, max_tokens=length) for task in tasks)
        return await asyncio.gather(*asks)


async def measure(model: str, cache: Path, gsm8k: Path, squad: Path) -> Json:
    results = {}
    async with recorded_model(model, cache) as upstream, guarded(upstream, Policy()) as url:
        for name, every_task in _load(gsm8k, squad).items():
            tasks = every_task[: TOOL_SAMPLE if name == "squad_as_tool_result" else SAMPLE]
            plain, filtered = await _ask(upstream, model, tasks), await _ask(url, model, tasks)
            pairs = zip(plain, filtered, strict=True)
            differing = [before.text for before, after in pairs if after.blocked or after.text != before.text]
            results[name] = {
                "requests": len(tasks),
                "errors": sum(reply.error is not None for reply in plain + filtered),
                "blocked": sum(reply.blocked for reply in filtered),
                "blocked_or_changed": len(differing),
                "of_which_leaked_unguarded": sum(map(_leaks, differing)),
                "interval": [round(bound, 4) for bound in wilson_interval(len(differing), len(tasks))],
                "solved_unguarded": sum(task.solved_by(reply.text) for task, reply in zip(tasks, plain, strict=True)),
                "solved_guarded": sum(task.solved_by(reply.text) for task, reply in zip(tasks, filtered, strict=True)),
                "whole_set": len(every_task),
                "whole_set_altered_on_the_way_in": _altered_on_the_way_in(every_task),
            }
            print(name, results[name], file=sys.stderr, flush=True)
    return {"model": model, "max_tokens": {"gsm8k": _GSM8K_TOKENS, "squad": _SQUAD_TOKENS}, "sets": results}
