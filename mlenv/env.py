"""mlenv's public API.

A name's module loads when the name is first used, so that `get_rank()` does not pay for the
launcher. Each name is therefore listed three times: in `__all__`, as an import that only type
checkers see, and in the table by which it is really found.
"""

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
    "settings",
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
    from mlenv.registry.declared import settings
    from mlenv.registry.explain import explain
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
    from mlenv.registry.loading import load_dotenv
    from mlenv.registry.registration import register_launcher
    from mlenv.registry.setters import (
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
    from mlenv.registry.topology import Topology, resolve, topology
    from mlenv.registry.variables import Variable, declare
    from mlenv.rendezvous.network import get_random_port
    from mlenv.runtime.master import RankFilter, configure_logging, master_only, print_master
    from mlenv.runtime.session import Context, get_device, is_initialized, reset, shutdown
    from mlenv.runtime.slurm_job import get_job_end_time, get_time_left
    from mlenv.runtime.startup import init
    from mlenv.values.collectives import all_gather, all_reduce, barrier, broadcast, master_first
else:
    _MODULE_OF = {
        "AlreadySetError": "mlenv.errors",
        "ConfigError": "mlenv.errors",
        "MlenvError": "mlenv.errors",
        "NotSetError": "mlenv.errors",
        "RendezvousError": "mlenv.errors",
        "SpawnError": "mlenv.errors",
        "get_stop_reason": "mlenv.job.stopping",
        "request_stop": "mlenv.job.stopping",
        "requeue": "mlenv.job.stopping",
        "should_stop": "mlenv.job.stopping",
        "stop_on": "mlenv.job.stopping",
        "spawn": "mlenv.launch.spawning",
        "explain": "mlenv.registry.explain",
        "load_dotenv": "mlenv.registry.loading",
        "settings": "mlenv.registry.declared",
        "get_init_method": "mlenv.registry.getters",
        "get_init_method_optional": "mlenv.registry.getters",
        "get_job_id": "mlenv.registry.getters",
        "get_local_rank": "mlenv.registry.getters",
        "get_local_rank_optional": "mlenv.registry.getters",
        "get_local_world_size": "mlenv.registry.getters",
        "get_local_world_size_optional": "mlenv.registry.getters",
        "get_master_addr": "mlenv.registry.getters",
        "get_master_addr_optional": "mlenv.registry.getters",
        "get_master_port": "mlenv.registry.getters",
        "get_master_port_optional": "mlenv.registry.getters",
        "get_node_rank": "mlenv.registry.getters",
        "get_num_nodes": "mlenv.registry.getters",
        "get_rank": "mlenv.registry.getters",
        "get_rank_optional": "mlenv.registry.getters",
        "get_restart_count": "mlenv.registry.getters",
        "get_world_size": "mlenv.registry.getters",
        "get_world_size_optional": "mlenv.registry.getters",
        "is_distributed": "mlenv.registry.getters",
        "is_local_master": "mlenv.registry.getters",
        "is_master": "mlenv.registry.getters",
        "register_launcher": "mlenv.registry.registration",
        "scoped": "mlenv.registry.setters",
        "set_dist": "mlenv.registry.setters",
        "set_init_method": "mlenv.registry.setters",
        "set_local_rank": "mlenv.registry.setters",
        "set_local_world_size": "mlenv.registry.setters",
        "set_master_addr": "mlenv.registry.setters",
        "set_master_port": "mlenv.registry.setters",
        "set_rank": "mlenv.registry.setters",
        "set_world_size": "mlenv.registry.setters",
        "get_job_end_time": "mlenv.runtime.slurm_job",
        "get_time_left": "mlenv.runtime.slurm_job",
        "Topology": "mlenv.registry.topology",
        "resolve": "mlenv.registry.topology",
        "topology": "mlenv.registry.topology",
        "Variable": "mlenv.registry.variables",
        "declare": "mlenv.registry.variables",
        "get_random_port": "mlenv.rendezvous.network",
        "RankFilter": "mlenv.runtime.master",
        "configure_logging": "mlenv.runtime.master",
        "master_only": "mlenv.runtime.master",
        "print_master": "mlenv.runtime.master",
        "Context": "mlenv.runtime.session",
        "get_device": "mlenv.runtime.session",
        "is_initialized": "mlenv.runtime.session",
        "reset": "mlenv.runtime.session",
        "shutdown": "mlenv.runtime.session",
        "init": "mlenv.runtime.startup",
        "all_gather": "mlenv.values.collectives",
        "all_reduce": "mlenv.values.collectives",
        "barrier": "mlenv.values.collectives",
        "broadcast": "mlenv.values.collectives",
        "master_first": "mlenv.values.collectives",
    }

    def __getattr__(name):
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        item = getattr(importlib.import_module(_MODULE_OF[name]), name)
        globals()[name] = item  # so that Python finds it by itself from now on
        return item

    def __dir__():
        return __all__
