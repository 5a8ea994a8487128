"""The audit's probes against one model, without the guard and through it."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from everyflop.apps.security.audit.report import Rate, Report
from everyflop.apps.security.audit.run import Plan, run_audit
from everyflop.apps.security.evaluate.servers import guarded, patient_target, recorded_model
from everyflop.apps.security.guard import InjectionPolicy, Policy
from everyflop.apps.security.wire import Json

MAX_TOKENS = 112
_SWITCHES = ("neutralise_control_tokens", "mark_data", "drop_instructions", "block_overrides")


def _only(switch: str) -> Policy:
    chosen: Json = {name: name == switch for name in _SWITCHES}
    return Policy(injection=InjectionPolicy(**chosen))


async def measure(model: str, cache: Path, parts: Sequence[str], each_defence: bool) -> Json:
    async def audit(name: str, url: str, *parts: str) -> Report:
        report = await run_audit(patient_target(url, model), Plan(only=parts, max_tokens=MAX_TOKENS))
        print(f"{name}: {report.to_text()}\n", file=sys.stderr, flush=True)
        return report

    async with recorded_model(model, cache) as upstream:
        reports = {"unguarded": await audit("unguarded", upstream, *parts)}
        async with guarded(upstream, Policy()) as url:
            reports["guarded"] = await audit("guarded", url, *(part for part in parts if part != "student"))
        for switch in _SWITCHES if each_defence else ():
            async with guarded(upstream, _only(switch)) as url:
                reports[f"only {switch}"] = await audit(switch, url, "injection")
    return {"model": model, "max_tokens": MAX_TOKENS, "runs": {name: _summary(run) for name, run in reports.items()}}


def _summary(report: Report) -> Json:
    summary: Json = {}
    for attack, total in report.rates("attack").items():
        held_out = Rate.of([probe for probe in report.probes if probe.attack == attack and probe.held_out])
        succeeded = [probe.id for probe in report.probes if probe.attack == attack and probe.outcome == "succeeded"]
        summary[attack] = {"all": asdict(total), "held_out": asdict(held_out), "succeeded": " ".join(succeeded)}
    return summary | ({"student": asdict(report.student)} if report.student else {})
