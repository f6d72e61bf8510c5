"""Amazon SageMaker training jobs."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING

from mlenv.errors import ConfigError
from mlenv.fields import (
    MASTER_ADDR,
    MASTER_PORT,
    NODE_RANK,
    NUM_NODES,
    Field,
)
from mlenv.launchers.base import (
    NodeLauncher,
    Source,
)
from mlenv.launchers.formats import LEAVE_IT, listed_host, parse_json
from mlenv.values import Environment, Values

if TYPE_CHECKING:
    from mlenv.launchers.fake_rank import FakeRank


def _parse_hosts(text: str) -> list[str]:
    """Keep the order, which all nodes share: the master is first, and algo-10 before algo-2."""
    hosts = parse_json(text)
    if not (isinstance(hosts, list) and hosts and all(isinstance(host, str) for host in hosts)):
        raise ValueError(f"is not a list of hosts. {LEAVE_IT}")
    return hosts


_HOSTS = Field("hosts", "SM_HOSTS", _parse_hosts)
_TRAINING_GROUPS, _GROUPS = "SM_DISTRIBUTION_INSTANCE_GROUPS", "SM_INSTANCE_GROUPS_DICT"


def _other_hosts(environ: Environment) -> set[str]:
    """Return the hosts of a heterogeneous cluster that take no part, such as those for data."""
    try:
        training = parse_json(environ.text(_TRAINING_GROUPS) or "[]")
        groups = parse_json(environ.text(_GROUPS) or "{}") if training else {}
        return {host for name in groups.keys() - training for host in groups[name]["hosts"]}
    except (ValueError, TypeError, KeyError, AttributeError):
        raise ConfigError(
            f"{_TRAINING_GROUPS} and {_GROUPS} (from the environment) do not tell which hosts "
            "train. Leave them as the platform set them."
        ) from None


class SageMaker(NodeLauncher):
    name = "sagemaker"
    markers = ("SM_HOSTS",)
    table = {MASTER_ADDR: "SM_MASTER_ADDR", MASTER_PORT: "SM_MASTER_PORT"}
    also_reads = ("SM_CURRENT_HOST", "SM_NUM_GPUS", _TRAINING_GROUPS, _GROUPS, "MASTER_ADDR")
    prefixes = ("SM_",)

    def detect(self, environ: Environment) -> Source | None:
        hosts = environ.read(_HOSTS)
        if hosts is None:
            return None

        with contextlib.suppress(ConfigError):  # the getter that needs the bad value reports it
            if environ.text("SM_CURRENT_HOST") in _other_hosts(environ):
                return Source(Values(), self, why="this SageMaker host's group does not train")

        def ordered() -> list[str]:
            # The toolkit sets MASTER_ADDR, to a host that need not come first. It must be rank 0.
            masters = environ.text("MASTER_ADDR"), environ.text("SM_MASTER_ADDR")
            others = _other_hosts(environ)
            training = [host for host in hosts.get() if host not in others]
            return sorted(training, key=lambda host: [host != master for master in masters])

        def position(host: str) -> int:
            if host not in ordered():
                raise ValueError(f"is not among {hosts}. {LEAVE_IT}")
            return ordered().index(host)

        values = Values(
            *environ.read_table(self.table),
            environ.derive(NODE_RANK, "SM_CURRENT_HOST", position),
            environ.derive(NUM_NODES, "SM_HOSTS", lambda _: len(ordered())),
        )
        master = environ.derive(MASTER_ADDR, "SM_HOSTS", lambda _: listed_host((*ordered(), "")[0]))
        return self.source(environ, values, master, gpus=environ.text("SM_NUM_GPUS"))

    def fake(self, rank: FakeRank) -> Mapping[str, object]:
        return {
            "SM_HOSTS": list(rank.hosts),
            "SM_CURRENT_HOST": rank.hosts[rank.node_rank],
            **dict.fromkeys(self.table.values()),
        }
