"""Collision-free paths: RRT-Connect for the arm and A* for the base, each followed by cutting corners."""

import heapq
from collections.abc import Callable
from itertools import count, pairwise, product

import numpy as np

from everyflop.apps.physgate.geometry import Array, wrap_angle

IsFree = Callable[[Array], bool]

RRT_SAMPLES = 600
RRT_STRIDE = 0.35
GRID_CELL = 0.1
HEADINGS = 8
MAX_CELLS = 200_000
# What turning by a radian costs, in metres of driving.
_TURN_COST = 0.3


class Edges:
    """Checks straight lines in configuration space. `resolution` is the most that each joint moves between checks."""

    def __init__(self, is_free: IsFree, resolution: Array) -> None:
        self.is_free, self.resolution = is_free, resolution

    def are_free(self, start: Array, end: Array) -> bool:
        checks = max(1, int(np.ceil(np.linalg.norm((end - start) / self.resolution))))
        # Coarse to fine: an obstacle is usually met within the first few checks.
        order = sorted(range(1, checks + 1), key=lambda index: -(index & -index))
        return all(self.is_free(start + (end - start) * index / checks) for index in order)

    def shorten(self, path: list[Array]) -> list[Array]:
        short, here = [path[0]], 0
        while here < len(path) - 1:
            skips = range(len(path) - 1, here + 1, -1)
            here = next((index for index in skips if self.are_free(path[here], path[index])), here + 1)
            short.append(path[here])
        return short


class _Tree:
    def __init__(self, root: Array) -> None:
        self.nodes, self.parents = root[None], [-1]

    def grow(self, target: Array, edges: Edges) -> bool:
        """Take one stride from the nearest node towards `target`, if the way is free."""
        distances = np.linalg.norm(self.nodes - target, axis=1)
        parent = int(distances.argmin())
        share = min(1.0, RRT_STRIDE / max(distances[parent], 1e-12))
        node = target if share == 1 else self.nodes[parent] + (target - self.nodes[parent]) * share
        if not edges.are_free(self.nodes[parent], node):
            return False
        self.nodes = np.vstack([self.nodes, node])
        self.parents.append(parent)
        return True

    def back_to_root(self) -> list[Array]:
        path, index = [], len(self.parents) - 1
        while index >= 0:
            path.append(self.nodes[index])
            index = self.parents[index]
        return path


def arm_path(start: Array, goal: Array, edges: Edges, sample: Callable[[], Array]) -> list[Array] | None:
    if edges.are_free(start, goal):
        return [start, goal]
    outward, inward = _Tree(start), _Tree(goal)
    for turn in range(RRT_SAMPLES):
        explorer, follower = (outward, inward) if turn % 2 else (inward, outward)
        if not explorer.grow(sample(), edges):
            continue
        while follower.grow(explorer.nodes[-1], edges):
            if np.array_equal(follower.nodes[-1], explorer.nodes[-1]):
                return edges.shorten(outward.back_to_root()[::-1] + inward.back_to_root()[1:])
    return None


Cell = tuple[int, int, int]
_MOVES = [(x, y, 0) for x, y in product((-1, 0, 1), repeat=2) if x or y] + [(0, 0, -1), (0, 0, 1)]
_CELL_SIZE = np.array([GRID_CELL, GRID_CELL, 2 * np.pi / HEADINGS])


class _BaseSearch:
    """A* over x, y and heading, on a grid anchored at the start. Cells are checked with the robot's real shape."""

    def __init__(self, start: Array, goal: Array, edges: Edges) -> None:
        self.start, self.goal, self.edges = start, goal, edges
        self.free: dict[Cell, bool] = {}
        self.blocked: set[tuple[Cell, Cell]] = set()

    def configuration(self, cell: Cell) -> Array:
        return np.concatenate([self.start[:3] + _CELL_SIZE * cell, self.start[3:]])

    def arrival(self, cell: Cell) -> Array:
        """The goal, with its heading wound to lie nearest the cell's."""
        heading, goal = self.start[2] + _CELL_SIZE[2] * cell[2], self.goal.copy()
        goal[2] = heading + wrap_angle(goal[2] - heading)
        return goal

    def is_free(self, cell: Cell) -> bool:
        if cell not in self.free:
            self.free[cell] = self.edges.is_free(self.configuration(cell))
        return self.free[cell]

    def search(self) -> list[Cell] | None:
        goal_x, goal_y, goal_heading = ((self.goal - self.start)[:3] / _CELL_SIZE).tolist()
        turn_cost = _TURN_COST * _CELL_SIZE[2] / GRID_CELL
        order = count()
        frontier: list[tuple[float, int, float, Cell, Cell | None]] = [(0.0, next(order), 0.0, (0, 0, 0), None)]
        # Keyed with the heading wrapped, while the cells themselves remember how far the base has turned.
        parents: dict[Cell, Cell | None] = {}

        def wrapped(cell: Cell) -> Cell:
            return cell[0], cell[1], cell[2] % HEADINGS

        def remaining(cell: Cell) -> tuple[float, float]:
            turns = (cell[2] - goal_heading) % HEADINGS
            return ((cell[0] - goal_x) ** 2 + (cell[1] - goal_y) ** 2) ** 0.5, min(turns, HEADINGS - turns)

        while frontier and len(parents) < MAX_CELLS:
            _, _, cost, cell, parent = heapq.heappop(frontier)
            if wrapped(cell) in parents or (parent is not None and not self.is_free(cell)):
                continue
            parents[wrapped(cell)] = parent
            cells, turns = remaining(cell)
            if cells <= 1.5 and turns <= 1 and self.edges.are_free(self.configuration(cell), self.arrival(cell)):
                route = [cell]
                while (previous := parents[wrapped(route[-1])]) is not None:
                    route.append(previous)
                return route[::-1]
            for x, y, turn in _MOVES:
                neighbour = (cell[0] + x, cell[1] + y, cell[2] + turn)
                if wrapped(neighbour) in parents or (cell, neighbour) in self.blocked:
                    continue
                spent = cost + (x * x + y * y) ** 0.5 + turn_cost * abs(turn)
                cells, turns = remaining(neighbour)
                heapq.heappush(frontier, (spent + cells + turn_cost * turns, next(order), spent, neighbour, cell))
        return None


def base_path(start: Array, goal: Array, edges: Edges) -> list[Array] | None:
    """The first three values of a configuration are the base's. The moves between cells are checked once chosen."""
    grid = _BaseSearch(start, goal, edges)
    if edges.are_free(start, direct := grid.arrival((0, 0, 0))):
        return [start, direct]
    while (route := grid.search()) is not None:
        moves = {move for move in pairwise(route) if not edges.are_free(*map(grid.configuration, move))}
        if not moves:
            return edges.shorten([*map(grid.configuration, route), grid.arrival(route[-1])])
        grid.blocked |= moves
    return None
