"""The physics gate: the trajectory is played in many varied worlds, and objects are held by contact alone."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic, perf_counter

import numpy as np

from everyflop.apps.physgate.geometry import Array
from everyflop.apps.physgate.logic import State, goal_conditions, unmet_goal
from everyflop.apps.physgate.monitor import Fault, Monitor, centres
from everyflop.apps.physgate.plan import Plan
from everyflop.apps.physgate.simulate_cpu import CpuSimulator
from everyflop.apps.physgate.trajectory import Trajectory
from everyflop.apps.physgate.verdict import Failure, Settings
from everyflop.apps.physgate.workspace import Workspace
from everyflop.apps.physgate.worlds import CHUNK_FRAMES, Simulator, Worlds, make_worlds
from everyflop.core.errors import InputError
from everyflop.support.extras import require_extra

# Told how many more percent are done.
Progress = Callable[[int], None]

MAX_HISTORY_VALUES = 1 << 29
_REST_FRAMES = 6
# These say nothing about the plan's chances, so no success rate can excuse them.
_NEVER_PASS = ("diverged", "timeout")


@dataclass(frozen=True)
class Rollouts:
    """`faults` is by world. `film` is the qpos of the world that `failure` describes, or of the first one."""

    faults: dict[int, Fault]
    failure: Failure | None
    film: np.ndarray
    point: Array | None
    steps: int
    seconds: float


def _simulator(worlds: Worlds, device: str) -> Simulator:
    if device == "cpu":
        return CpuSimulator(worlds)
    require_extra("physgate-gpu", "mujoco_warp")
    from everyflop.apps.physgate.simulate_warp import WarpSimulator

    return WarpSimulator(worlds, device)


def run_rollouts(
    plan: Plan,
    workspace: Workspace,
    trajectory: Trajectory,
    settings: Settings,
    seconds_left: float,
    progress: Progress,
) -> Rollouts:
    scene, count, last = workspace.scene, settings.rollouts, len(trajectory) - 1
    if count * trajectory.qpos.size > MAX_HISTORY_VALUES:
        most = MAX_HISTORY_VALUES // trajectory.qpos.size
        raise InputError(
            f"{count:,} rollouts of {trajectory.duration:.0f} s do not fit in memory. Ask for at most {most:,}."
        )
    worlds = make_worlds(scene, trajectory, workspace.resting_geoms, count, settings.seed)
    simulator, monitor = _simulator(worlds, settings.device), Monitor(workspace, trajectory, worlds.sensors)
    # Compiling a GPU's kernels is not the plan's doing, so the clock starts here.
    deadline, started = monotonic() + seconds_left, perf_counter()
    history = np.empty((count, last + 1, scene.model.nq), np.float32)
    history[:, 0] = worlds.draws.qpos
    ends, faults, steps = np.zeros(count, int), dict[int, Fault](), 0
    running, failed_before = np.arange(count), list[int]()
    for frame in range(0, last, CHUNK_FRAMES):
        frames = min(CHUNK_FRAMES, last - frame)
        chunk = simulator.advance(frame, frames, running)
        history[running, frame + 1 : frame + 1 + frames], ends[running] = chunk.qpos, frame + frames
        steps += len(running) * frames * worlds.substeps
        found = {int(running[row]): fault for row, fault in monitor.first_faults(chunk, frame).items()}
        faults = found | faults
        if monotonic() > deadline:
            faults = dict.fromkeys(range(count), Fault(frame + frames, "timeout")) | faults
            break
        # A world that has failed runs one chunk more, so that its film shows what follows.
        running, failed_before = np.setdiff1d(running, failed_before + _diverged(found)), list(faults)
        progress(100 * (frame + frames) // last - 100 * frame // last)
        if not len(running):
            break
    seconds = perf_counter() - started
    survivors = np.setdiff1d(np.arange(count), list(faults))
    faults |= _final_faults(plan, monitor, history[survivors, -_REST_FRAMES:], survivors)

    excused = count - len(faults) >= scene.rules.min_success_rate * count - 1e-9
    fatal = {world: fault for world, fault in faults.items() if fault.cause in _NEVER_PASS}
    if excused and not fatal:
        world = next(world for world in range(count) if world not in faults)
        return Rollouts(faults, None, history[world].copy(), None, steps, seconds)
    world = _typical(fatal or faults, trajectory)
    film = history[world, : ends[world] + 1].copy()
    failure, point = _explain(faults[world], world, film, worlds, monitor)
    return Rollouts(faults, failure, film, point, steps, seconds)


def _diverged(faults: dict[int, Fault]) -> list[int]:
    return [world for world, fault in faults.items() if fault.cause == "diverged"]


def _final_faults(plan: Plan, monitor: Monitor, last_frames: np.ndarray, worlds: np.ndarray) -> dict[int, Fault]:
    scene, trajectory = monitor.scene, monitor.trajectory
    goal, faults = goal_conditions(plan, scene), monitor.still_moving(last_frames)
    holding = item.name if (item := monitor.handled(-1)) else None
    for row, qpos in enumerate(last_frames[:, -1] if goal else ()):
        if row not in faults and (problem := unmet_goal(goal, State.observe(scene, qpos, holding), scene)):
            faults[row] = Fault(len(trajectory) - 1, "goal", problem)
    return {int(worlds[row]): fault for row, fault in faults.items()}


def _typical(faults: dict[int, Fault], trajectory: Trajectory) -> int:
    """The first world among those that failed in the commonest way."""
    kinds = {
        world: (trajectory.step[fault.frame], fault.cause, fault.subject) for world, fault in sorted(faults.items())
    }
    commonest = Counter(kinds.values()).most_common(1)[0][0]
    return next(world for world, kind in kinds.items() if kind == commonest)


def _explain(
    fault: Fault, world: int, film: np.ndarray, worlds: Worlds, monitor: Monitor
) -> tuple[Failure, Array | None]:
    """The fault in words, and the point in space to look at."""
    workspace, trajectory = monitor.workspace, monitor.trajectory
    scene, name, qpos = workspace.scene, fault.subject, film[fault.frame]
    item = scene.objects.get(name) if fault.cause != "tracking" else None
    point = centres(item, qpos) if item else None
    message = {
        "diverged": "the simulation diverged, or ran out of room for contacts",
        "timeout": "the time limit ran out before the rollouts ended",
        "tracking": f"joint {name} cannot follow its path: it is overloaded or blocked",
        "toppled": f"{name} topples",
        "push_failed": f"{name} does not follow the push",
        "not_at_rest": f"{name} is still moving when the plan ends",
    }.get(fault.cause, name)
    if fault.cause in ("collision", "keep_out"):
        handled = monitor.handled(fault.frame)
        if fault.cause == "collision":
            workspace.watch(handled, carried=item is not None)
        else:
            workspace.watch_zones(handled)
        nearest = workspace.nearest_in(qpos)
        if nearest.point is None:
            message = f"{name or 'the robot'} brushes against something"
        else:
            mover, other = workspace.pair_names(nearest, handled)
            message, point = f"{mover} {'hits' if fault.cause == 'collision' else 'enters'} {other}", nearest.point
    elif item and fault.cause == "slipped":
        mass = item.mass * worlds.body_mass[world, item.body]
        friction = scene.grip_friction(item) * worlds.draws.friction[world]
        message = f"{name} slips from the fingers ({mass:.2f} kg and friction {friction:.2f} in this rollout)"
    elif item and fault.cause == "displaced":
        x, y, z = centres(item, film[-1]) - centres(item, trajectory.qpos[fault.frame])
        fell = z < -scene.rules.tolerance
        message = (
            f"{name} falls {-z:.2f} m" if fell else f"{name} ends up {np.hypot(x, y):.3f} m from where it should be"
        )
    step = None if fault.cause == "goal" else int(trajectory.step[fault.frame])
    return Failure("physics", fault.cause, message, step, round(fault.frame * trajectory.period, 6), world), point
