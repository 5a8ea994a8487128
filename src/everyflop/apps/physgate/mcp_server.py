"""The gate as MCP tools. The scenes are fixed when the server starts, so a client cannot name a file."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Any

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

from everyflop import __version__
from everyflop.apps.physgate.audit import AuditLog
from everyflop.apps.physgate.documents import require_known
from everyflop.apps.physgate.language_model import LanguageModel
from everyflop.apps.physgate.plan import GOAL_FORMS, parse_plan
from everyflop.apps.physgate.planner import search
from everyflop.apps.physgate.prompts import plan_schema, steps_text
from everyflop.apps.physgate.scene import Scene, load_scene
from everyflop.apps.physgate.verdict import Settings
from everyflop.core.errors import EveryflopError, InputError


def build_server(sources: list[str], model: LanguageModel, log: AuditLog, settings: Settings) -> MCPServer:
    by_name = {load_scene(source).name: source for source in sources}
    if len(by_name) < len(sources):
        raise InputError("Two scenes have the same name. Rename one's file.")
    server = MCPServer(
        "physgate",
        version=__version__,
        log_level="WARNING",
        instructions=f"Checks robot plans in physics. Read a scene, then check a plan. Scenes: {', '.join(by_name)}.",
    )
    busy = Lock()

    @contextmanager
    def opened(name: str | None) -> Iterator[Scene]:
        """Read afresh, so that a verdict is never about a scene that was edited since. A call uses every core."""
        try:
            if name is None and len(by_name) > 1:
                raise InputError(f"Name a scene: {', '.join(by_name)}.")
            name = next(iter(by_name)) if name is None else name
            require_known(name, by_name, "scene", "scene")
            with busy:
                yield load_scene(by_name[name])
        except EveryflopError as error:
            raise ToolError(str(error)) from error

    @server.tool(name="scene")
    def describe(scene: str | None = None) -> dict[str, Any]:
        """Describe a scene: its robot, objects, surfaces, stations and safety rules, and how to write a plan for it."""
        with opened(scene) as loaded:
            how = {"steps": steps_text(loaded), "goals": GOAL_FORMS, "plan_schema": plan_schema(loaded, with_goal=True)}
            return loaded.describe() | how

    @server.tool(name="check")
    def check(plan: dict[str, Any] | list[dict[str, Any]], scene: str | None = None) -> dict[str, Any]:
        """Try a plan against the rules, kinematics and physics. `failure` gives the step, time and cause.

        A plan looks like {"goal": ["red on tray"], "steps": [{"action": "pick", "object": "red"},
        {"action": "place", "object": "red", "on": "tray"}]}.
        """
        with opened(scene) as loaded:
            trial, entry = log.check(parse_plan(plan, loaded), loaded, settings)
            return trial.verdict.to_json() | {"audit_entry": entry.number, "audit_hash": entry.hash}

    @server.tool(name="plan")
    def plan(
        task: str, scene: str | None = None, goal: list[str] | None = None, candidates: int = 4, rounds: int = 3
    ) -> dict[str, Any]:
        """Have the server's own model write plans for a task. Returns the best that passed, or a `plan` of null."""
        with opened(scene) as loaded:
            return search(
                task, loaded, model, log, settings, goal=goal or [], candidates=candidates, rounds=rounds
            ).to_json()

    return server
