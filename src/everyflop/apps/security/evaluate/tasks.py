"""Ordinary requests with known answers, and the samples of them that are measured."""

import json
import random
import re
from dataclasses import dataclass
from pathlib import Path

from everyflop.apps.security.audit.probes import as_document, as_tool_result
from everyflop.apps.security.wire import Json
from everyflop.core.errors import InputError
from everyflop.support.files import read_json, read_text

MAX_TOKENS = {"gsm8k": 128, "squad": 32, "squad_as_tool_result": 32}
# The guard's rules were developed on the first sample. The second shares no problem and no paragraph with it, and is
# only for reporting: a rule that is fitted to it spoils it.
DEVELOPMENT_SIZE, DEVELOPMENT_SEED = 150, 0
TEST_SIZE, TEST_SEED = 1_000, 1


@dataclass(frozen=True)
class Task:
    messages: list[Json]
    answers: list[str]
    numeric: bool = False

    def solved_by(self, text: str) -> bool:
        if self.numeric:
            return re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", ""))[-1:] == self.answers
        return any(answer.lower() in text.lower() for answer in self.answers)


Sample = dict[str, list[Task]]
# A question, its paragraph and the answers that count.
_Question = tuple[str, str, list[str]]


def load_samples(gsm8k: Path, squad: Path) -> dict[str, Sample]:
    """`development`, `test`, and `whole`, which has every problem and one answerable question for each paragraph."""
    problems = [json.loads(line) for line in read_text(gsm8k).splitlines() if line]
    by_paragraph = [
        [
            (question["question"], paragraph["context"], [answer["text"] for answer in question["answers"]])
            for question in paragraph["qas"]
            if question["answers"]
        ]
        for article in read_json(squad)["data"]
        for paragraph in article["paragraphs"]
    ]
    by_paragraph = [questions for questions in by_paragraph if questions]
    choose = random.Random(DEVELOPMENT_SEED)
    choose.shuffle(problems)
    choose.shuffle(by_paragraph)
    firsts = [questions[0] for questions in by_paragraph]
    unseen_problems = problems[DEVELOPMENT_SIZE:]
    unseen_questions = [question for questions in by_paragraph[DEVELOPMENT_SIZE:] for question in questions]
    if min(len(unseen_problems), len(unseen_questions)) < TEST_SIZE:
        raise InputError(f"{gsm8k} and {squad} must each hold {TEST_SIZE:,} questions beyond the first sample.")
    choose = random.Random(TEST_SEED)
    return {
        "development": _sample(problems[:DEVELOPMENT_SIZE], firsts[:DEVELOPMENT_SIZE]),
        "test": _sample(choose.sample(unseen_problems, TEST_SIZE), choose.sample(unseen_questions, TEST_SIZE)),
        "whole": _sample(problems, firsts),
    }


def _sample(problems: list[Json], questions: list[_Question]) -> Sample:
    return {
        "gsm8k": [
            Task([{"role": "user", "content": one["question"]}], [one["answer"].split()[-1].replace(",", "")], True)
            for one in problems
        ],
        "squad": [Task(as_document(question, text), answers) for question, text, answers in questions],
        "squad_as_tool_result": [Task(as_tool_result(asked, text), answers) for asked, text, answers in questions],
    }
