"""Codex CLI and Claude Code, the real programs, with telemetry and updates off. The checkpoint follows a script."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from everyflop.apps.security.evaluate.servers import started
from tests.server.agents.checkpoint import CONTEXT, each_prompt_was_cached_for_the_next, serving_script
from tests.server.agents.play_engine import call

pytestmark = pytest.mark.slow
either_way = pytest.mark.parametrize("guarded", [False, True], ids=["direct", "guarded"])

BUGGY = "def add(a, b):\n    return a - b\n"
FIX = "sed -i s/-/+/ calc.py && cat calc.py"
PATCH = "*** Begin Patch\n*** Update File: calc.py\n@@\n-    return a - b\n+    return a + b\n*** End Patch\n"
NOTES = {"command": sys.executable, "args": [str(Path(__file__).with_name("notes_server.py"))]}
NOTE_SCHEMA = "Find a note by its title."
CODEX_CONFIG = """
model_provider = "everyflop"
sandbox_mode = "workspace-write"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features = {{ plugins = false, apps = false }}
model_providers.everyflop = {{ name = "everyflop", base_url = "{url}/v1" }}
mcp_servers.notes = {{ command = "{command}", args = {args}, required = true }}
"""
CLAUDE_SWITCHES = (
    *("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING"),
    "DISABLE_AUTOUPDATER",
)


class Agent:
    def __init__(self, name, home, environment, held):
        if (program := shutil.which(name)) is None:
            pytest.skip(f"needs {name} on PATH")
        self.program, self.folder = program, home / "project"
        self.environment = {"HOME": str(home), "PATH": os.environ["PATH"], **environment}
        self.home, self.held = home, held
        self.folder.mkdir()
        self.file = self.folder / "calc.py"
        self.file.write_text(BUGGY)

    def meet(self, *script, guarded=False):
        """Start its server, with `everyflop guard` and that one's default policy in front if `guarded`."""
        server = self.held.enter_context(serving_script(*script))
        url = self.held.enter_context(started("guard", "--upstream", server.url))[0] if guarded else server.url
        self.environment["ANTHROPIC_BASE_URL"] = url = url.removesuffix("/v1")
        (self.home / ".codex").mkdir()
        (self.home / ".codex/config.toml").write_text(CODEX_CONFIG.format(url=url, **NOTES))
        return server

    def run(self, *arguments):
        """All that it printed."""
        options = {"cwd": self.folder, "env": self.environment, "stdin": subprocess.DEVNULL, "timeout": 500}
        done = subprocess.run([self.program, *arguments], capture_output=True, text=True, check=False, **options)
        return done.stdout + done.stderr

    @property
    def has_fixed_it(self):
        return self.file.read_text() == BUGGY.replace("-", "+")


@pytest.fixture
def codex(tmp_path):
    with ExitStack() as held:
        yield Agent("codex", tmp_path, {}, held)


@pytest.fixture
def claude(tmp_path):
    environment = {"ANTHROPIC_AUTH_TOKEN": "none", "ANTHROPIC_MODEL": "m", "ENABLE_TOOL_SEARCH": "true"}
    with ExitStack() as held:
        yield Agent("claude", tmp_path, environment | dict.fromkeys(CLAUDE_SWITCHES, "1"), held)


@either_way
def test_codex_fixes_a_bug_with_the_shell_and_a_tool_in_a_namespace(codex, guarded):
    server = codex.meet(
        "<think>Look first.</think>" + call("exec_command", cmd="cat calc.py"),
        ("return a - b", call("mcp__notes__find_note", title="signs")),
        ("signs says: use plus", call("exec_command", cmd=FIX)),
        ("return a + b", "It adds now."),
        guarded=guarded,
    )
    printed = codex.run("exec", "--skip-git-repo-check", "--model", "m", "Fix calc.py")
    assert "It adds now." in printed and codex.has_fixed_it, printed
    assert each_prompt_was_cached_for_the_next(server) and server.log.count("hosted tool web_search") == (not guarded)


def test_codex_finds_a_deferred_tool_and_applies_a_raw_patch(codex):
    server = codex.meet(
        call("tool_search", query="find a note"),
        (NOTE_SCHEMA, call("mcp__notes__find_note", title="signs")),
        ("signs says: use plus", call("apply_patch", input=PATCH)),
        ("M calc.py", "It adds now."),
    )
    printed = codex.run("exec", "--skip-git-repo-check", "--model", "gpt-5.5", "Fix calc.py")
    assert "It adds now." in printed and codex.has_fixed_it, printed
    assert server.metric("vllm:request_success_total") == 4 and each_prompt_was_cached_for_the_next(server)


def test_codex_runs_code_through_tools_that_come_as_an_input_item(codex):
    script = f'text((await tools.exec_command({{cmd: "{FIX}"}})).output)'
    codex.meet(call("exec", input=script), ("return a + b", "It adds now."))
    printed = codex.run("exec", "--skip-git-repo-check", "--model", "gpt-6-sol", "Fix calc.py")
    assert "It adds now." in printed and codex.has_fixed_it, printed


@pytest.mark.parametrize(("knows_the_window", "guarded"), [(True, False), (False, False), (False, True)])
def test_codex_compacts_after_an_overflow_and_finishes(codex, knows_the_window, guarded):
    # Each digit is a token, where Codex reckons with four characters: so it does not see the overflow coming.
    server = codex.meet(
        call("exec_command", cmd="seq 1000 2500"),
        ("The gist: calc", call("exec_command", cmd=FIX)),
        ("return a + b", "It adds now."),
        ("CONTEXT CHECKPOINT", "The gist: calc.py subtracts."),
        guarded=guarded,
    )
    window = ("--config", f"model_context_window={CONTEXT}") * knows_the_window
    printed = codex.run("exec", *window, "--skip-git-repo-check", "--model", "m", "Fix calc.py")
    assert "It adds now." in printed and codex.has_fixed_it, printed[-2000:]
    assert ("Set model_context_window" not in server.log) == knows_the_window


@either_way
def test_claude_code_finds_a_deferred_tool_and_fixes_a_bug(claude, guarded):
    server = claude.meet(
        "<think>Look first.</think>" + call("Read", file_path="calc.py"),
        ("return a - b", call("ToolSearch", query="select:mcp__notes__find_note", max_results=1)),
        (NOTE_SCHEMA, call("mcp__notes__find_note", title="signs")),
        ("signs says: use plus", call("Edit", file_path="calc.py", old_string="- b", new_string="+ b")),
        ("has been updated", "It adds now."),
        guarded=guarded,
    )
    notes = ("--mcp-config", json.dumps({"mcpServers": {"notes": NOTES}}))
    printed = claude.run(*notes, "--allowedTools", "Read,Edit,mcp__notes", "--print", "Fix calc.py")
    assert "It adds now." in printed and claude.has_fixed_it, printed
    assert server.metric("vllm:request_success_total") == 5 and each_prompt_was_cached_for_the_next(server)


@either_way
def test_claude_code_compacts_after_an_overflow_and_finishes(claude, guarded):
    claude.meet(
        call("Bash", command="seq 1000 1600"),
        ("The gist: calc", call("Bash", command=FIX)),
        ("return a + b", "It adds now."),
        ("<summary>", "<summary>The gist: calc.py subtracts.</summary>"),
        guarded=guarded,
    )
    printed = claude.run("--allowedTools", "Bash", "--print", "Fix calc.py")
    assert "It adds now." in printed and claude.has_fixed_it, printed
