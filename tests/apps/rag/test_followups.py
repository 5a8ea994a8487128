import io

import pytest

from everyflop.apps.rag.answering.followups import understand
from everyflop.apps.rag.records import Turn
from everyflop.apps.rag.terminal import converse
from tests.apps.rag.stand_ins import embed, models, pipeline_over

BAKER = Turn("Who is the head baker?", answer="Anna Berg")
PHONE = "What is her phone number?"


@pytest.mark.parametrize(
    ("earlier", "question", "expected"),
    [
        (BAKER, PHONE, "What is Anna Berg's phone number?"),
        (BAKER, "And her email?", "What is Anna Berg's email?"),
        (Turn("When did Tom Weiss join?", answer="In May"), "Where does he live?", "Where does Tom Weiss live?"),
        (Turn("How long does the Kestrel pump last?"), "What does it cost?", "What does the Kestrel pump cost?"),
        (Turn("What is the cap for Tier 2?"), "What about Tier 3?", "What is the cap for Tier 3?"),
        (Turn("How long is rye bread baked?"), "And baguettes?", "How long is baguettes baked?"),
        (Turn("What is the rent?"), "And in Oslo?", "What is the rent in Oslo?"),
        (Turn(PHONE, clarification="Who?"), "Maria Lopez", "What is Maria Lopez's phone number?"),
        (Turn(PHONE, clarification="Who?"), "And Eva Roth?", "What is Eva Roth's phone number?"),
        (Turn("Who bakes?", answer="First name: Eva; Last name: Roth"), PHONE, "What is Eva Roth's phone number?"),
        (Turn("How much does an HVAC technician cost?"), "And a plumber?", "How much does a plumber cost?"),
        (BAKER, "Where are backups stored?", None),
        (BAKER, "How long does it take to bake bread?", None),
        (BAKER, "Can an employee take her leave early?", None),
    ],
)
def test_follow_up_is_made_to_stand_alone(earlier, question, expected):
    assert understand(question, [earlier], embed) == (expected or question, None)


@pytest.mark.parametrize(
    ("history", "question", "expected"),
    [
        ([], PHONE, 'Who do you mean by "her"?'),
        ([], "What does it cost?", 'What do you mean by "it"?'),
        ([Turn("Who bakes?", answer="Anna Berg and Eva Roth")], PHONE, "Who do you mean: Anna Berg or Eva Roth?"),
        ([Turn("Who is Anna's manager?", answer="Eva Roth")], PHONE, "Who do you mean: Eva Roth or Anna?"),
        ([BAKER, Turn("Who does the accounts?")], PHONE, 'Who do you mean by "her"?'),
    ],
)
def test_unclear_pronoun_gets_a_question_back(history, question, expected):
    assert understand(question, history, embed).clarification == expected


def test_conversation_in_the_terminal(tmp_path, monkeypatch, capsys):
    files = {"a.csv": "Name,Phone\nAnna Berg,555-0141\nEva Roth,555-0178\n"}
    monkeypatch.setattr(
        "sys.stdin", io.StringIO("What is her phone?\nEva Roth\nAnd Anna Berg?\n\nWhat is her phone?\n")
    )
    converse(pipeline_over(tmp_path, files, models()).ask, as_json=False)
    assert [line for line in capsys.readouterr().out.split("\n") if line and not line.startswith("[1]")] == [
        'Who do you mean by "her"?',
        "Understood as: What is Eva Roth's phone?",
        "Eva Roth – Phone: 555-0178",
        "    Name: Eva Roth | Phone: 555-0178",
        "Understood as: What is Anna Berg's phone?",
        "Anna Berg – Phone: 555-0141",
        "    Name: Anna Berg | Phone: 555-0141",
        'Who do you mean by "her"?',
    ]
