"""Kubernetes and the clouds. Most start one process on each node."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple, TypeGuard

from mlenv.core import fields
from mlenv.core.fields import Field, parse_count, parse_host, parse_index, split_tcp_url
from mlenv.core.values import Environment, Values, known
from mlenv.detection.base import (
    LEAVE_IT,
    Launcher,
    NodeLauncher,
    Source,
    derive_port,
    listed_host,
    port_from,
)
from mlenv.errors import ConfigError


def _parse_json(text: str) -> Any:
    import json

    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not JSON ({error}). {LEAVE_IT}") from None


def _is_list_of_text(items: object) -> TypeGuard[list[str]]:
    return isinstance(items, list) and all(isinstance(item, str) for item in items)


class Kubeflow(NodeLauncher):
    """PyTorchJob and Trainer v2. Both start one pod a node, and expect torchrun in it."""

    name = "kubeflow"
    markers = ("PET_NNODES",)
    table = {
        fields.NODE_RANK: "PET_NODE_RANK",
        fields.NUM_NODES: "PET_NNODES",
        fields.MASTER_ADDR: "PET_MASTER_ADDR",
        fields.MASTER_PORT: "PET_MASTER_PORT",
    }
    also_reads = ("PET_NPROC_PER_NODE", "RANK", "WORLD_SIZE", "LOCAL_RANK")
    prefixes = ("PET_",)

    def detect(self, environ: Environment) -> Source | None:
        values = environ.read_table(self.table)
        if not environ.text("LOCAL_RANK"):
            values = Values(environ.read(fields.NODE_RANK, "RANK"), *values)
        nodes = values[fields.NUM_NODES]
        if ":" in nodes.text or fields.NODE_RANK not in values:
            if nodes.text in ("1", "1:1"):
                return Source(Values(), self)
            return Source(Values(), self, other_nodes=f"{nodes} describes an elastic Kubeflow job")
        promised = environ.read(fields.LOCAL_WORLD_SIZE, "PET_NPROC_PER_NODE")
        if promised and promised.text in ("auto", "cpu", "gpu", "xpu"):
            promised = None
        return self.source(environ, values, promised_ranks=promised)


class Kubernetes(NodeLauncher):
    """A Kubernetes indexed Job. The user gives the number of pods in WORLD_SIZE, and the master."""

    name = "kubernetes"
    markers = ("JOB_COMPLETION_INDEX",)
    table = {fields.NODE_RANK: "JOB_COMPLETION_INDEX", fields.NUM_NODES: "WORLD_SIZE"}
    also_reads = ("RANK", "LOCAL_RANK")

    def detect(self, environ: Environment) -> Source | None:
        if environ.text("WORLD_SIZE") == "1":
            return None  # the pods are independent tasks
        source = super().detect(environ)
        if source is None:
            return None
        # If a launcher inside the pod has set WORLD_SIZE, it no longer counts pods. But no such
        # launcher has rank 0 in a later pod, where it can only be an image's.
        rank = environ.text("RANK")
        is_left_over = rank == "0" and environ.text("JOB_COMPLETION_INDEX") != "0"
        return source if source.explains or not rank or is_left_over else None


class SkyPilot(NodeLauncher):
    """SkyPilot lists its nodes' addresses, with the head node first."""

    name = "skypilot"
    markers = ("SKYPILOT_NODE_RANK",)
    table = {
        fields.NODE_RANK: "SKYPILOT_NODE_RANK",
        fields.NUM_NODES: "SKYPILOT_NUM_NODES",
        fields.JOB_ID: "SKYPILOT_TASK_ID",
    }
    also_reads = ("SKYPILOT_NODE_IPS", "SKYPILOT_NUM_GPUS_PER_NODE")
    prefixes = ("SKYPILOT_",)

    def detect(self, environ: Environment) -> Source | None:
        listing = "SKYPILOT_NODE_IPS"
        counted = environ.derive(fields.NUM_NODES, listing, lambda ips: len(ips.split()))
        first = environ.derive(fields.MASTER_ADDR, listing, lambda ips: listed_host(ips.split()[0]))
        values = Values(counted, *environ.read_table(self.table))
        return self.source(environ, values, first, gpus=environ.text("SKYPILOT_NUM_GPUS_PER_NODE"))


def _parse_hosts(text: str) -> list[str]:
    """Return the hosts in their given order, which all nodes share: algo-10 is before algo-2."""
    hosts = _parse_json(text)
    if not (hosts and _is_list_of_text(hosts)):
        raise ValueError(f"is not a list of hosts. {LEAVE_IT}")
    return hosts


_HOSTS = Field("hosts", "SM_HOSTS", _parse_hosts)
_TRAINING_GROUPS = "SM_DISTRIBUTION_INSTANCE_GROUPS"
_GROUPS = "SM_INSTANCE_GROUPS_DICT"


def _other_hosts(environ: Environment) -> set[str]:
    """Return the hosts of a heterogeneous cluster that take no part, such as those for data."""
    try:
        training = _parse_json(environ.text(_TRAINING_GROUPS) or "[]")
        groups = _parse_json(environ.text(_GROUPS) or "{}") if training else {}
        return {host for name in groups.keys() - training for host in groups[name]["hosts"]}
    except (ValueError, TypeError, KeyError, AttributeError):
        raise ConfigError(
            f"{_TRAINING_GROUPS} and {_GROUPS} (from the environment) do not tell which hosts "
            "train. Leave them as the platform set them."
        ) from None


def _with_first(master: str | None, hosts: list[str]) -> list[str]:
    """Return `hosts` with `master` moved to the front, if it is among them."""
    front = [host for host in hosts if host == master]
    rest = [host for host in hosts if host != master]
    return front + rest


class SageMaker(NodeLauncher):
    """Amazon SageMaker lists the hosts as JSON. A node's rank is its place in that list."""

    name = "sagemaker"
    markers = ("SM_HOSTS",)
    table = {fields.MASTER_ADDR: "SM_MASTER_ADDR", fields.MASTER_PORT: "SM_MASTER_PORT"}
    also_reads = ("SM_CURRENT_HOST", "SM_NUM_GPUS", _TRAINING_GROUPS, _GROUPS, "MASTER_ADDR")
    prefixes = ("SM_",)

    def detect(self, environ: Environment) -> Source | None:
        hosts = environ.read_table({_HOSTS: "SM_HOSTS"})[_HOSTS]
        with contextlib.suppress(ConfigError):  # the getter that needs the bad value reports it
            if environ.text("SM_CURRENT_HOST") in _other_hosts(environ):
                return Source(Values(), self, why="this SageMaker host's group does not train")

        def ordered() -> list[str]:
            # The toolkit sets MASTER_ADDR, to a host that need not come first. It must be rank 0.
            others = _other_hosts(environ)
            training = [host for host in hosts.get() if host not in others]
            training = _with_first(environ.text("SM_MASTER_ADDR"), training)
            return _with_first(environ.text("MASTER_ADDR"), training)

        def first(_: str) -> str:
            return listed_host(next(iter(ordered()), ""))

        def position(host: str) -> int:
            if host not in ordered():
                raise ValueError(f"is not among {hosts}. {LEAVE_IT}")
            return ordered().index(host)

        values = Values(
            *environ.read_table(self.table),
            environ.derive(fields.NODE_RANK, "SM_CURRENT_HOST", position),
            environ.derive(fields.NUM_NODES, "SM_HOSTS", lambda _: len(ordered())),
        )
        master = environ.derive(fields.MASTER_ADDR, "SM_HOSTS", first)
        return self.source(environ, values, master, gpus=environ.text("SM_NUM_GPUS"))


# Pools 2 and 3 hold parameter or reduction servers and evaluators.
_WORKER_POOLS = ("workerpool0", "chief", "master", "workerpool1", "worker")


class _Workers(NamedTuple):
    """The machines of a Vertex job that train."""

    addresses: list[str]
    own_position: int | None  # None if this machine is not among them


def _parse_spec(text: str) -> _Workers:
    spec = _parse_json(text)
    try:
        pool = spec["task"]["type"]
        index = spec["task"]["index"]
        pools = {name: spec["cluster"].get(name, []) for name in _WORKER_POOLS}
        if not all(map(_is_list_of_text, pools.values())):
            raise TypeError
        workers = [(name, number) for name in pools for number in range(len(pools[name]))]
        position = workers.index((pool, index)) if pool in _WORKER_POOLS else None
    except (KeyError, TypeError, AttributeError, ValueError):
        raise ValueError(f"does not place this task in a cluster. {LEAVE_IT}") from None
    return _Workers([pools[name][number] for name, number in workers], position)


def _vertex_master(text: str) -> tuple[str, int]:
    address = _parse_spec(text).addresses[0]
    try:
        return split_tcp_url(address)
    except ValueError:
        raise ValueError(f"lists {address[:80]!r}, which is no HOST:PORT. {LEAVE_IT}") from None


class Vertex(NodeLauncher):
    """Google's Vertex AI describes its pools of machines, and this one's place, as JSON."""

    name = "vertex"
    markers = ("CLUSTER_SPEC",)
    table = {fields.JOB_ID: "CLOUD_ML_JOB_ID"}

    def detect(self, environ: Environment) -> Source | None:
        job = environ.read_table(self.table)
        spec = "CLUSTER_SPEC"
        with contextlib.suppress(ValueError):  # the getter that needs the bad value reports it
            if _parse_spec(environ.text(spec) or "").own_position is None:
                return Source(job, self, why="this Vertex task is no worker")
        node = environ.derive(
            fields.NODE_RANK, spec, lambda text: _parse_spec(text).own_position or 0
        )
        nodes = environ.derive(
            fields.NUM_NODES, spec, lambda text: len(_parse_spec(text).addresses)
        )
        host = environ.derive(fields.MASTER_ADDR, spec, lambda text: _vertex_master(text)[0])
        port = environ.derive(fields.MASTER_PORT, spec, lambda text: _vertex_master(text)[1])
        return self.source(environ, Values(*job, node, nodes), host, port)


MAIN_INDEX = "AWS_BATCH_JOB_MAIN_NODE_INDEX"
MAIN_ADDRESS = "AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS"


def _without_node(job_id: str) -> str:
    """Return the id that all nodes share. Each has its own number after a `#`."""
    return job_id.partition("#")[0]


class AwsBatch(NodeLauncher):
    """A multi-node parallel job of AWS Batch."""

    name = "awsbatch"
    markers = ("AWS_BATCH_JOB_NODE_INDEX",)
    table = {
        fields.NODE_RANK: "AWS_BATCH_JOB_NODE_INDEX",
        fields.NUM_NODES: "AWS_BATCH_JOB_NUM_NODES",
        fields.JOB_ID: "AWS_BATCH_JOB_ID",
        fields.RESTART_COUNT: "AWS_BATCH_JOB_ATTEMPT",
    }
    also_reads = (MAIN_INDEX, MAIN_ADDRESS)
    prefixes = ("AWS_BATCH_",)

    def detect(self, environ: Environment) -> Source | None:
        node = self.table[fields.NODE_RANK]
        job = self.table[fields.JOB_ID]
        attempt = self.table[fields.RESTART_COUNT]
        main = environ.read(fields.NODE_RANK, MAIN_INDEX)

        def main_first(text: str) -> int:
            """Number the nodes with the main one first: only its address is known to the others."""
            index = parse_index(text)
            main_index = main.get() if main else 0
            if index == main_index:
                return 0
            return index + 1 if index < main_index else index

        values = Values(
            *environ.read_table(self.table),
            environ.derive(fields.NODE_RANK, node, main_first),
            environ.read(fields.JOB_ID, job, _without_node),
            environ.derive(fields.RESTART_COUNT, attempt, lambda n: parse_count(n) - 1),
        )
        master = environ.derive(fields.MASTER_ADDR, MAIN_ADDRESS, parse_host)
        is_main = environ.text(node) == (main.text if main else "0")
        if master is None and is_main and environ.hostname:
            master = known(fields.MASTER_ADDR, environ.hostname, "derived: this is the main node")
        port = environ.derive(fields.MASTER_PORT, job, lambda id: derive_port(_without_node(id)))
        return self.source(environ, values, master, port)


_AZURE_MPI_MASTER = "AZ_BATCHAI_MPI_MASTER_NODE"


def _without_port(address: str) -> str:
    return listed_host(address.partition(":")[0])  # the port is Azure Batch's own


class AzureML(Launcher):
    """Azure Machine Learning: the standard variables, or MPI's with a master of its own."""

    name = "azureml"
    markers = ("AZUREML_RUN_ID", "AZ_BATCH_MASTER_NODE", _AZURE_MPI_MASTER)
    table = {
        fields.RANK: "RANK",
        fields.LOCAL_RANK: "LOCAL_RANK",
        fields.WORLD_SIZE: "WORLD_SIZE",
        fields.NODE_RANK: "NODE_RANK",
        fields.MASTER_ADDR: "MASTER_ADDR",
        fields.MASTER_PORT: "MASTER_PORT",
        fields.JOB_ID: "AZUREML_RUN_ID",
    }
    prefixes = ("AZ_BATCH",)

    def detect(self, environ: Environment) -> Source:
        values = environ.read_table(self.table)
        master = environ.derive(fields.MASTER_ADDR, "AZ_BATCH_MASTER_NODE", _without_port)
        master = master or environ.derive(fields.MASTER_ADDR, _AZURE_MPI_MASTER, listed_host)
        derived = Values(master, port_from(values.get(fields.JOB_ID)))
        if not values.has(fields.RANK, fields.WORLD_SIZE, fields.NODE_RANK, fields.JOB_ID):
            return Source(values.only([fields.JOB_ID]), self, derived=derived)
        return Source(
            values,
            self,
            why="AZUREML_RUN_ID is set",
            defines_world=True,
            derived=derived,
            explains=("RANK", "WORLD_SIZE", "LOCAL_RANK"),
        )
