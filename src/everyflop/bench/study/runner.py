"""Runs the cases of a study one after another, saving after every repeat."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from everyflop.bench.load.metrics import combine
from everyflop.bench.load.server import Server
from everyflop.bench.load.session import Session
from everyflop.bench.load.workload import plan_requests
from everyflop.bench.physics import Physics
from everyflop.bench.planning.footprint import read_footprint
from everyflop.bench.results import Case, Load, Results, Run, check_writable, write_results
from everyflop.bench.saved import describe_machine, read_results
from everyflop.bench.study.definition import CasePlan, Study, fill
from everyflop.bench.study.launch import displayed, free_port, last_words, launched, wait_until_healthy
from everyflop.core.errors import EveryflopError, InputError
from everyflop.hardware.datasheets import DATASHEETS

OFFLINE_TIMEOUT_S = 4 * 3600


def _same_load(run: Run, load: Load) -> bool:
    # A replay's context limit is filled in from the server.
    return replace(run.load, repeats=load.repeats, max_model_len=load.max_model_len and run.load.max_model_len) == load


def _is_finished(run: Run, load: Load) -> bool:
    return _same_load(run, load) and len(run.repeats) >= load.repeats and all(r["completed"] for r in run.repeats)


class StudyRunner:
    """Resumes from `output` if it exists, and takes finished runs of identical cases from the files in `reuse`."""

    def __init__(self, study: Study, output: Path, reuse: Sequence[Path], notify: Callable[[str], None]) -> None:
        check_writable(output)
        for load in study.loads:
            plan_requests(load)
        self._study, self._output, self._notify = study, output, notify
        self._logs = output.with_name(f"{output.stem}-logs")
        stored = {case.label: case for case in (read_results(output).cases if output.exists() else [])}
        donors = {case.fingerprint: case for path in reuse for case in read_results(path).cases}
        cases = []
        for plan in study.cases:
            case = stored.pop(plan.label, None)
            if case and case.runs and case.fingerprint != plan.fingerprint:
                raise InputError(
                    f"{output} holds runs of {plan.label!r} under another command or setup. Choose another --json "
                    "(and --reuse this one), or delete it."
                )
            if not (case and case.runs):
                case = Case(label=plan.label, setup=plan.setup, fingerprint=plan.fingerprint)
                if donor := donors.get(plan.fingerprint):
                    case.setup = donor.setup
                    case.runs = [run for run in donor.runs if any(_is_finished(run, load) for load in study.loads)]
            cases.append(case)
        cases += [case for case in stored.values() if case.runs]
        self.results = Results(title=study.title, waterfall=study.waterfall, published=study.published, cases=cases)

    def run(self, only: Sequence[str] = ()) -> list[Case]:
        """Returns the cases that failed. One failure does not stop the rest."""
        failed = []
        for number, (plan, case) in enumerate(zip(self._study.cases, self.results.cases, strict=False), 1):
            if only and plan.label not in only:
                continue
            loads = [load for load in self._study.loads if not any(_is_finished(run, load) for run in case.runs)]
            self._notify(f"[{number}/{len(self._study.cases)}] {plan.label}" + ("" if loads else ": already measured"))
            name = re.sub(r"[^\w.=]+", "-", plan.label).strip("-")[:80]
            log = self._logs / f"{number:02}-{name}.log"
            case.error = None
            try:
                if loads:
                    (self._run_offline if plan.offline else self._run_server)(plan, case, loads, log)
            except EveryflopError as error:
                case.error = f"{error} {last_words(log)}" if log.exists() else str(error)
                self._notify(f"{plan.label} failed: {case.error}")
                failed.append(case)
            write_results(self._output, self.results)
        return failed

    def _record(self, case: Case, load: Load, run: Run) -> None:
        earlier = next((index for index, old in enumerate(case.runs) if _same_load(old, load)), None)
        if earlier is None:
            case.runs.append(run)
        elif not _is_finished(case.runs[earlier], replace(load, repeats=len(run.repeats) + 1)):
            case.runs[earlier] = run
        write_results(self._output, self.results)

    def _run_server(self, plan: CasePlan, case: Case, loads: list[Load], log: Path) -> None:
        port = free_port()
        command = [word.replace("{port}", str(port)) for word in plan.command]
        key = command[command.index("--api-key") + 1] if "--api-key" in command[:-1] else None
        server = Server(f"http://127.0.0.1:{port}", key)
        setup = replace(plan.setup, command=displayed(plan.command, plan.env), provenance=describe_machine())
        with launched(command, plan.env, log) as process:
            wait_until_healthy(process, server, plan.health, self._study.start_timeout_s)
            with closing(Session(server, setup)) as session:
                case.setup = session.setup
                for load in loads:
                    for run in session.measure(load):
                        # What a dying server left half done is no measurement, and a resume must redo it.
                        if process.poll() is not None:
                            raise EveryflopError(f"The server exited with status {process.returncode} under load.")
                        self._record(case, load, run)
                    if not run.repeats[-1]["completed"]:
                        raise EveryflopError(run.warnings[0].message)

    def _run_offline(self, plan: CasePlan, case: Case, loads: list[Load], log: Path) -> None:
        for load in loads:
            repeats = []
            for _ in range(load.repeats):
                measured = _measure_offline(plan, load, log)
                repeats += measured.runs[0].repeats
                run = combine(load, repeats)
                setup = case.setup = replace(
                    measured.setup, command=displayed(plan.command, plan.env), model_config=plan.setup.model_config
                )
                # The same yardstick as the study's servers, where there is one.
                if setup.model_config and setup.gpu in DATASHEETS:
                    model = read_footprint(setup.model_config, setup.quantization, setup.kv_cache_dtype)
                    Physics(model, DATASHEETS[setup.gpu], setup).check(run)
                self._record(case, load, run)


def _measure_offline(plan: CasePlan, load: Load, log: Path) -> Case:
    """The command writes a result of `bench throughput` at {json}."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        lengths = {"input_len": load.input_len, "output_len": load.output_len}
        values = lengths | {"num_prompts": len(plan_requests(load)), "json": result}
        with launched([fill(word, values) for word in plan.command], plan.env, log) as process:
            try:
                status = process.wait(OFFLINE_TIMEOUT_S)
            except subprocess.TimeoutExpired as error:
                raise EveryflopError(f"The command ran past {OFFLINE_TIMEOUT_S:,} s.") from error
        if status:
            raise EveryflopError(f"The command exited with status {status}.")
        return read_results(result).cases[0]
