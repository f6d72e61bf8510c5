"""The functions that read the registry. None of them writes, warns or imports torch.

Each can be called anywhere: before `init()`, in a DataLoader worker, or under `torch.compile`.

`get_rank()`, `get_world_size()` and `is_master()` have a shortcut: after `init()` they take the
numbers of its session, which is quicker than the cache's look at `os.environ`.
"""

from __future__ import annotations

from mlenv.core import fields
from mlenv.core.values import Values
from mlenv.registry.caching import getter
from mlenv.registry.checks import check_ranges
from mlenv.registry.current import current
from mlenv.registry.state import state


def get_rank() -> int:
    """Return this process's number in the job; 0 for a lone process.

    It is the default process group's if there is one. Otherwise it comes from `set_rank()`, `RANK`,
    the launcher's own variable such as `SLURM_PROCID`, or `.env`, in that order.

    Raises:
        NotSetError: the process is one of several, and nothing supplies its rank.
        ConfigError: a variable is malformed, or at odds with another.

    Example:
        torch.manual_seed(1234 + env.get_rank())
    """
    session = state.session
    return session.rank if session is not None and session.can_answer() else _rank()


def get_world_size() -> int:
    """Return the number of processes in the job; 1 for a lone process.

    Raises:
        NotSetError: the process is one of several, and nothing supplies their number.
        ConfigError: a variable is malformed, or at odds with another.

    Example:
        shard = files[env.get_rank() :: env.get_world_size()]
    """
    session = state.session
    return session.world_size if session is not None and session.can_answer() else _world_size()


def is_master() -> bool:
    """Tell whether this is rank 0, as a lone process is.

    Raises:
        NotSetError: the process is one of several, and nothing supplies its rank.
        ConfigError: a variable is malformed, or at odds with another.

    Example:
        if env.is_master():
            torch.save(model.state_dict(), "model.pt")
    """
    session = state.session
    return session.is_master if session is not None and session.can_answer() else _is_master()


@getter
def _rank() -> int:
    return current().get(fields.RANK)


@getter
def _world_size() -> int:
    return current().get(fields.WORLD_SIZE)


@getter
def _is_master() -> bool:
    now = current()
    if now.get_optional(fields.RANK) is None:
        local_rank = now.get_optional(fields.LOCAL_RANK)
        node_rank = now.get_optional(fields.NODE_RANK)
        if local_rank or node_rank:
            return False  # whichever rank it is, it is not the first
    return get_rank() == 0


@getter
def get_rank_optional() -> int | None:
    """Return this process's number in the job, or None if nothing supplies it.

    Raises:
        ConfigError: a variable is malformed, or at odds with another.
    """
    return current().get_optional(fields.RANK)


@getter
def get_local_rank() -> int:
    """Return this process's number on its node; 0 for a lone process.

    Where the launcher does not tell, `init()` counts it. To choose a GPU, use `get_device()`:
    some launchers show each rank only its own.

    Raises:
        NotSetError: the process is one of several, and nothing supplies its local rank.
        ConfigError: a variable is malformed, or at odds with another.

    Example:
        cache = f"/tmp/cache-{env.get_local_rank()}"
    """
    return current().get(fields.LOCAL_RANK)


@getter
def get_local_rank_optional() -> int | None:
    """Return this process's number on its node, or None if nothing supplies it.

    Raises:
        ConfigError: a variable is malformed, or at odds with another.
    """
    return current().get_optional(fields.LOCAL_RANK)


@getter
def get_world_size_optional() -> int | None:
    """Return the number of processes in the job, or None if nothing supplies it.

    Raises:
        ConfigError: a variable is malformed, or at odds with another.
    """
    return current().get_optional(fields.WORLD_SIZE)


@getter
def get_local_world_size() -> int:
    """Return the number of processes on this node; 1 for a lone process.

    Where the launcher does not tell, `init()` counts it.

    Raises:
        NotSetError: the process is one of several, and nothing supplies this number.
        ConfigError: a variable is malformed, or at odds with another.
    """
    return current().get(fields.LOCAL_WORLD_SIZE)


@getter
def get_local_world_size_optional() -> int | None:
    """Return the number of processes on this node, or None if nothing supplies it.

    Raises:
        ConfigError: a variable is malformed, or at odds with another.
    """
    return current().get_optional(fields.LOCAL_WORLD_SIZE)


@getter
def get_master_addr() -> str:
    """Return the host at which the ranks meet.

    Raises:
        NotSetError: nothing supplies it, as in a lone process.
        ConfigError: a variable is malformed, or at odds with another.
    """
    return current().get(fields.MASTER_ADDR)


@getter
def get_master_addr_optional() -> str | None:
    """Return the host at which the ranks meet, or None if nothing supplies it.

    Raises:
        ConfigError: a variable is malformed, or at odds with another.
    """
    return current().get_optional(fields.MASTER_ADDR)


@getter
def get_master_port() -> int:
    """Return the port at which the ranks meet.

    Raises:
        NotSetError: nothing supplies it, as in a lone process.
        ConfigError: a variable is malformed, or at odds with another.
    """
    return current().get(fields.MASTER_PORT)


@getter
def get_master_port_optional() -> int | None:
    """Return the port at which the ranks meet, or None if nothing supplies it.

    Raises:
        ConfigError: a variable is malformed, or at odds with another.
    """
    return current().get_optional(fields.MASTER_PORT)


@getter
def get_init_method() -> str:
    """Return torch's rendezvous URL, which in a job of several ranks is `env://` unless it is set.

    Raises:
        NotSetError: it is unset, and the process is alone or its world size unknown.
        ConfigError: a variable is malformed, or at odds with another.
    """
    return current().get(fields.INIT_METHOD)


@getter
def get_init_method_optional() -> str | None:
    """Return torch's rendezvous URL, or None if nothing supplies it.

    Raises:
        ConfigError: a variable is malformed, or at odds with another.
    """
    return current().get_optional(fields.INIT_METHOD)


@getter
def get_node_rank() -> int:
    """Return this node's number in the job; 0 for a lone process.

    Where the launcher does not tell, `init()` counts it.

    Raises:
        NotSetError: the process is one of several, and nothing supplies this number.
        ConfigError: a variable is malformed, or at odds with another.
    """
    return current().get(fields.NODE_RANK)


@getter
def get_num_nodes() -> int:
    """Return the number of nodes in the job; 1 for a lone process.

    Where the launcher does not tell, `init()` counts it.

    Raises:
        NotSetError: the process is one of several, and nothing supplies this number.
        ConfigError: a variable is malformed, or at odds with another.
    """
    return current().get(fields.NUM_NODES)


@getter
def get_job_id() -> str | None:
    """Return the id that the outermost launcher gave the job, or None.

    Raises:
        ConfigError: a variable is malformed, or at odds with another.
    """
    return current().get_optional(fields.JOB_ID)


@getter
def get_restart_count() -> int:
    """Return how often `mlenv run` or torchrun restarted the ranks, or else the scheduler the job.

    Raises:
        ConfigError: a variable is malformed, or at odds with another.
    """
    return current().get_optional(fields.RESTART_COUNT) or 0


@getter
def is_local_master() -> bool:
    """Tell whether this is local rank 0, as a lone process is.

    Raises:
        NotSetError: the process is one of several, and nothing supplies its local rank.
        ConfigError: a variable is malformed, or at odds with another.
    """
    local_rank = get_local_rank()
    resolution = current().resolution
    if local_rank and resolution.has_group():
        # Where a framework has put the GPU's number there, no rank of the node may have 0.
        check_ranges(
            Values(resolution.value(fields.LOCAL_RANK), resolution.value(fields.WORLD_SIZE))
        )
    return local_rank == 0


@getter
def is_distributed() -> bool:
    """Tell whether the job has several ranks, or the user has set an init method.

    Raises:
        NotSetError: the variables hint at several ranks, but do not settle it.
        ConfigError: a variable is malformed, or at odds with another.
    """
    if get_world_size_optional() is None and (get_rank_optional() or get_local_rank_optional()):
        return True  # whatever the size is
    return get_world_size() > 1 or get_init_method_optional() is not None
