"""A rank that the leader starts on its own machine."""

import sys

from everyflop.core.ranks import Place
from everyflop.runner.ranks.processes import live_with

if __name__ == "__main__":
    parent, rank, tensor_size, stages, port = map(int, sys.argv[1:])
    # Before torch is imported, which takes seconds.
    live_with(parent)
    from everyflop.engine.rank_startup import follow
    from everyflop.runner.ranks.world import World

    follow(World.join_local(Place(rank, tensor_size, stages), port))
