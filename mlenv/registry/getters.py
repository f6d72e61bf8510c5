"""The functions that read the registry. None of them writes, warns or imports torch.

In a job of several ranks, one whose value nothing supplies raises `NotSetError`. One whose
variables are malformed or at odds raises `ConfigError`, and so does its `_optional` form.
"""

from __future__ import annotations

from mlenv.core import fields
from mlenv.registry.caching import getter
from mlenv.registry.current import current
from mlenv.registry.state import state

# The first three are called at every step. While the group of `init()` is still torch's default,
# they answer from the session. The test is `is_live()` written out, since a call costs a quarter.
# Traced code must not touch the probes: torch 2.7 would compile anew for each group.


def get_rank() -> int:
    """Return this process's number in the job; 0 for a lone process."""
    if (session := state.session) is not None:
        is_compiling = session.is_compiling
        if not is_compiling():
            groups, ours = session.probes
            if (group := groups.WORLD) is ours() and group is not None:
                return session.rank
    return _rank()


def get_world_size() -> int:
    """Return the number of processes in the job; 1 for a lone process."""
    if (session := state.session) is not None:
        is_compiling = session.is_compiling
        if not is_compiling():
            groups, ours = session.probes
            if (group := groups.WORLD) is ours() and group is not None:
                return session.world_size
    return _world_size()


def is_master() -> bool:
    """Tell whether this is rank 0."""
    if (session := state.session) is not None:
        is_compiling = session.is_compiling
        if not is_compiling():
            groups, ours = session.probes
            if (group := groups.WORLD) is ours() and group is not None:
                return session.is_master
    return _is_master()


@getter
def _rank() -> int:
    return current().get(fields.RANK)


@getter
def _world_size() -> int:
    return current().get(fields.WORLD_SIZE)


@getter
def _is_master() -> bool:
    get = current().get_optional
    if get(fields.RANK) is None:
        local_rank, node_rank = get(fields.LOCAL_RANK), get(fields.NODE_RANK)
        if local_rank or node_rank:
            return False  # whichever rank it is
    return get_rank() == 0


@getter
def get_rank_optional() -> int | None:
    """Return this process's number in the job, or None if nothing supplies it."""
    return current().get_optional(fields.RANK)


@getter
def get_local_rank() -> int:
    """Return this process's number on its node; 0 for a lone process."""
    return current().get(fields.LOCAL_RANK)


@getter
def get_local_rank_optional() -> int | None:
    """Return this process's number on its node, or None if nothing supplies it."""
    return current().get_optional(fields.LOCAL_RANK)


@getter
def get_world_size_optional() -> int | None:
    """Return the number of processes in the job, or None if nothing supplies it."""
    return current().get_optional(fields.WORLD_SIZE)


@getter
def get_local_world_size() -> int:
    """Return the number of processes on this node; 1 for a lone process."""
    return current().get(fields.LOCAL_WORLD_SIZE)


@getter
def get_local_world_size_optional() -> int | None:
    """Return the number of processes on this node, or None if nothing supplies it."""
    return current().get_optional(fields.LOCAL_WORLD_SIZE)


@getter
def get_master_addr() -> str:
    """Return the host at which the ranks meet, or raise `NotSetError`."""
    return current().get(fields.MASTER_ADDR)


@getter
def get_master_addr_optional() -> str | None:
    """Return the host at which the ranks meet, or None if nothing supplies it."""
    return current().get_optional(fields.MASTER_ADDR)


@getter
def get_master_port() -> int:
    """Return the port at which the ranks meet, or raise `NotSetError`."""
    return current().get(fields.MASTER_PORT)


@getter
def get_master_port_optional() -> int | None:
    """Return the port at which the ranks meet, or None if nothing supplies it."""
    return current().get_optional(fields.MASTER_PORT)


@getter
def get_init_method() -> str:
    """Return torch's rendezvous URL. Unset, it is `env://`, or `NotSetError` in a world of one."""
    return current().get(fields.INIT_METHOD)


@getter
def get_init_method_optional() -> str | None:
    """Return torch's rendezvous URL, or None if nothing supplies it."""
    return current().get_optional(fields.INIT_METHOD)


@getter
def get_node_rank() -> int:
    """Return this node's number in the job; 0 for a lone process."""
    return current().get(fields.NODE_RANK)


@getter
def get_num_nodes() -> int:
    """Return the number of nodes in the job; 1 for a lone process."""
    return current().get(fields.NUM_NODES)


@getter
def get_job_id() -> str | None:
    """Return the id that the outermost launcher gave the job, or None."""
    return current().get_optional(fields.JOB_ID)


@getter
def get_restart_count() -> int:
    """Return how often torchrun restarted this node's ranks, or else the scheduler the job."""
    return current().get_optional(fields.RESTART_COUNT) or 0


@getter
def is_local_master() -> bool:
    """Tell whether this is local rank 0."""
    return get_local_rank() == 0


@getter
def is_distributed() -> bool:
    """Tell whether the world is above 1, or the user set an init method."""
    if get_world_size_optional() is None and (get_rank_optional() or get_local_rank_optional()):
        return True  # whatever the size is
    return get_world_size() > 1 or get_init_method_optional() is not None
