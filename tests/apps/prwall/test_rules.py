import pytest

from everyflop.core.errors import InputError


def verdicts(data):
    return {pull["number"]: (pull["status"], pull["ground"]) for pull in data["pull_requests"]}


def test_statuses_are_told_apart(github, build):
    for state in ("merged", "open", "draft", "closed"):
        github.add(state=state)
    github.add(state="closed", draft=True, labels=["Merged"])
    github.add("pytorch/pytorch", "closed", labels=["merged"])
    github.add("pytorch/pytorch", "open", labels=["Merged", "Reverted"])
    github.add("Author/own")
    assert verdicts(build()) == {
        1: ("merged", "button"),
        2: ("in_review", None),
        3: ("draft", None),
        4: ("closed", None),
        5: ("closed", None),
        6: ("merged", "label"),
        7: ("in_review", None),
    }
    assert 8 in verdicts(build(toml="include_own = true"))


def test_reverted_work_counts_only_if_a_commit_closed_it_again(github, build):
    for number, last_commit in ((1, "b" * 40), (2, None)):
        github.add("pytorch/pytorch", "closed", labels=["Merged", "Reverted"], created=github.now)
        github.documents[f"/repos/pytorch/pytorch/issues/{number}/events"] = [
            {"event": "closed", "commit_id": "a" * 40},
            {"event": "reopened"},
            {"event": "closed", "commit_id": last_commit},
            {"event": "referenced", "commit_id": "c" * 40},
        ]
    for _ in range(2):
        assert verdicts(build()) == {1: ("merged", "label"), 2: ("closed", "reverted")}
    assert sum(path.endswith("/events") for path, *_ in github.requests) == 2


CONFIG = """
[repos."Bors/*"]
merged_title_prefixes = ["[Merged by Bors]"]
name = "Café"
[repos."bors/noise"]
hide = true
[repos."author/famous"]
hide = false
[repos."pytorch/pytorch"]
name = "PyTorch"
[overrides]
"UP/stream#5" = "merged"
"up/stream#6" = "hidden"
"up/typo#1" = "closed"
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_rules_and_overrides_apply_however_the_file_is_saved(github, build, reports, encoding):
    github.add("bors/lib", "closed", "[Merged by Bors] - Prove it")
    github.add("bors/noise")
    github.add("author/famous")
    github.add("pytorch/pytorch", "closed", labels=["Merged"])
    github.add(state="closed")
    github.add()
    data = build(toml=CONFIG.replace("\n", "\r\n").replace(" ", "\xa0").encode(encoding))
    assert [(pull["project"], pull["ground"]) for pull in data["pull_requests"]] == [
        ("up/stream", "override"),
        ("PyTorch", "label"),
        ("author/famous", "button"),
        ("Café", "title"),
    ]
    assert data["totals"]["merged"] == 4
    assert reports == ["The override for up/typo#1 matches no public pull request by author"]


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("title = ", "not valid TOML"),
        ("titel = 'x'", "titel"),
        ("version = 2", "version"),
        ("readme_rows = 0", "readme_rows"),
        ("[repos.pytorch]", "OWNER/NAME"),
        ("[repos.'a/b']\nmerged_labels = 'Merged'", "merged_labels"),
        ("overrides = {'a/b' = 'merged'}", "#NUMBER"),
        ("overrides = {'a/b#1' = 'landed'}", "landed"),
        pytest.param("a = " + "[" * 5000, "nested too deeply|not valid TOML", id="deep"),
    ],
)
def test_a_wrong_config_is_named_before_any_request(github, build, toml, message):
    with pytest.raises(InputError, match=message):
        build(toml=toml)
    assert github.requests == []
