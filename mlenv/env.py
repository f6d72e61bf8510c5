"""mlenv's public face. A name's module loads when the name is first used."""

import importlib
from typing import TYPE_CHECKING

# At once, since it notes the working directory and watches for forks.
import mlenv.registry.state  # noqa: F401

__all__ = [
    "AlreadySetError",
    "ConfigError",
    "Context",
    "MlenvError",
    "NotSetError",
    "RankFilter",
    "RendezvousError",
    "SpawnError",
    "Topology",
    "Variable",
    "all_gather",
    "all_reduce",
    "barrier",
    "broadcast",
    "configure_logging",
    "declare",
    "explain",
    "get_device",
    "get_init_method",
    "get_init_method_optional",
    "get_job_end_time",
    "get_job_id",
    "get_local_rank",
    "get_local_rank_optional",
    "get_local_world_size",
    "get_local_world_size_optional",
    "get_master_addr",
    "get_master_addr_optional",
    "get_master_port",
    "get_master_port_optional",
    "get_node_rank",
    "get_num_nodes",
    "get_random_port",
    "get_rank",
    "get_rank_optional",
    "get_restart_count",
    "get_stop_reason",
    "get_time_left",
    "get_world_size",
    "get_world_size_optional",
    "init",
    "is_distributed",
    "is_initialized",
    "is_local_master",
    "is_master",
    "load_dotenv",
    "master_first",
    "master_only",
    "print_master",
    "register_launcher",
    "request_stop",
    "requeue",
    "reset",
    "resolve",
    "scoped",
    "set_dist",
    "set_init_method",
    "set_local_rank",
    "set_local_world_size",
    "set_master_addr",
    "set_master_port",
    "set_rank",
    "set_world_size",
    "should_stop",
    "shutdown",
    "spawn",
    "stop_on",
    "topology",
]

if TYPE_CHECKING:
    from mlenv.errors import (
        AlreadySetError,
        ConfigError,
        MlenvError,
        NotSetError,
        RendezvousError,
        SpawnError,
    )
    from mlenv.job.stopping import get_stop_reason, request_stop, requeue, should_stop, stop_on
    from mlenv.launch.spawning import spawn
    from mlenv.registry.explain import explain
    from mlenv.registry.exports import load_dotenv
    from mlenv.registry.getters import (
        get_init_method,
        get_init_method_optional,
        get_job_id,
        get_local_rank,
        get_local_rank_optional,
        get_local_world_size,
        get_local_world_size_optional,
        get_master_addr,
        get_master_addr_optional,
        get_master_port,
        get_master_port_optional,
        get_node_rank,
        get_num_nodes,
        get_rank,
        get_rank_optional,
        get_restart_count,
        get_world_size,
        get_world_size_optional,
        is_distributed,
        is_local_master,
        is_master,
    )
    from mlenv.registry.setters import (
        register_launcher,
        scoped,
        set_dist,
        set_init_method,
        set_local_rank,
        set_local_world_size,
        set_master_addr,
        set_master_port,
        set_rank,
        set_world_size,
    )
    from mlenv.registry.slurm_job import get_job_end_time, get_time_left
    from mlenv.registry.topology import Topology, resolve, topology
    from mlenv.registry.variables import Variable, declare
    from mlenv.rendezvous.network import get_random_port
    from mlenv.runtime.master import RankFilter, configure_logging, master_only, print_master
    from mlenv.runtime.session import Context, get_device, is_initialized, reset, shutdown
    from mlenv.runtime.startup import init
    from mlenv.values.collectives import all_gather, all_reduce, barrier, broadcast, master_first
else:
    # Lightest first, since each is imported until one has the name.
    _MODULES = (
        *("errors", "registry.getters", "registry.setters", "registry.exports"),
        *("registry.topology", "registry.variables", "rendezvous.network"),
        *("registry.explain", "registry.slurm_job", "runtime.session", "runtime.master"),
        *("values.collectives", "job.stopping", "runtime.startup"),
        "launch.spawning",
    )

    def __getattr__(name):
        for module in _MODULES if name in __all__ else ():
            if item := vars(importlib.import_module(f"mlenv.{module}")).get(name):
                globals()[name] = item
                return item
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return __all__
