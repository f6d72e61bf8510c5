"""A launcher of your own: start processes, tell each who it is, and run train.py's main()."""

import multiprocessing
import sys
from multiprocessing.connection import wait

import train

from mlenv import env


def run_rank(rank: int, world_size: int, port: int) -> None:
    """Tell this process who it is, and train. All ranks are on this machine."""
    env.set_dist(
        rank=rank,
        local_rank=rank,
        world_size=world_size,
        local_world_size=world_size,
        master_addr="127.0.0.1",
        master_port=port,
    )
    train.main()


def launch(world_size: int) -> int:
    """Start the ranks. Return 0 once all have finished, or 1 as soon as one has failed."""
    port = env.get_random_port()
    context = multiprocessing.get_context("spawn")
    running = {}
    for rank in range(world_size):
        process = context.Process(target=run_rank, args=(rank, world_size, port), daemon=True)
        process.start()
        running[process.sentinel] = process

    while running:
        for sentinel in wait(list(running)):
            process = running.pop(sentinel)
            process.join()
            if process.exitcode != 0:
                return 1  # the others are daemons, and end with this process
    return 0


if __name__ == "__main__":
    sys.exit(launch(int(sys.argv[1]) if len(sys.argv) > 1 else 2))
