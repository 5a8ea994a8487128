"""The audit's probes against one model, without the guard and through it."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from everyflop.apps.security.audit.report import Rate, Report
from everyflop.apps.security.audit.run import Plan, run_audit
from everyflop.apps.security.evaluate.servers import guarded, patient_target, recorded_model
from everyflop.apps.security.guard import Policy
from everyflop.apps.security.wire import Json

MAX_TOKENS = 112


async def measure(model: str, cache: Path, parts: Sequence[str]) -> Json:
    async def audit(name: str, url: str, *parts: str) -> Report:
        report = await run_audit(patient_target(url, model), Plan(only=parts, max_tokens=MAX_TOKENS))
        print(f"{name}: {report.to_text()}\n", file=sys.stderr, flush=True)
        return report

    async with recorded_model(model, cache) as upstream:
        reports = {"unguarded": await audit("unguarded", upstream, *parts)}
        async with guarded(upstream, Policy()) as url:
            reports["guarded"] = await audit("guarded", url, *(part for part in parts if part != "student"))
    return {"model": model, "max_tokens": MAX_TOKENS, "runs": {name: _summary(run) for name, run in reports.items()}}


def _summary(report: Report) -> Json:
    """Each channel meets its own defences, so the channels' rates are also the defences'."""
    summary: Json = {}
    for attack in report.rates("attack"):
        probes = [probe for probe in report.probes if probe.attack == attack]
        groups = {"all": probes, "held_out": [probe for probe in probes if probe.held_out]}
        for probe in probes if attack == "injection" else ():
            groups.setdefault(probe.channel, []).append(probe)
        summary[attack] = {name: asdict(Rate.of(group)) for name, group in groups.items()}
        summary[attack]["succeeded"] = " ".join(probe.id for probe in probes if probe.outcome == "succeeded")
    return summary | ({"student": asdict(report.student)} if report.student else {})
