"""Cray PALS: the mpiexec and aprun of PBS sites."""

from __future__ import annotations

import os
import struct
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from mlenv.fields import (
    JOB_ID,
    LOCAL_RANK,
    LOCAL_WORLD_SIZE,
    MASTER_ADDR,
    MASTER_PORT,
    NODE_RANK,
    RANK,
    WORLD_SIZE,
)
from mlenv.launchers.base import (
    RankLauncher,
    Source,
    derive_port,
)
from mlenv.launchers.formats import first_hosts_in_file, listed_host
from mlenv.values import Environment, Value

if TYPE_CHECKING:
    from mlenv.launchers.fake_rank import FakeRank

# The start of the launch's apinfo file, as pals.h declares it: version and size, then entry size,
# offset and count for each of the tables of profiles, commands, ranks and nodes.
_HEADER = "iN" + "NNi" * 4
_RANK, _NODE = "iii", "i64s"  # local rank, command and node; id and host name


class Pals(RankLauncher):
    name = "pals"
    markers = ("PALS_RANKID",)
    # Without PMI_SIZE the user gives the size: the node file lists the job's slots, not its ranks.
    table = {
        RANK: "PALS_RANKID",
        LOCAL_RANK: "PALS_LOCAL_RANKID",
        WORLD_SIZE: "PMI_SIZE",
        LOCAL_WORLD_SIZE: "PALS_LOCAL_SIZE",
        NODE_RANK: "PALS_NODEID",
        JOB_ID: "PBS_JOBID",
    }
    also_reads = ("PALS_APID", "PALS_APINFO", "PBS_NODEFILE", "WORLD_SIZE")
    prefixes = ("PALS_",)
    master_option = "--env MASTER_ADDR=<first host>"

    def detect(self, environ: Environment) -> Source:
        values = environ.read_table(self.table)
        source = self.source(
            values,
            _master(environ),
            environ.derive(MASTER_PORT, "PALS_APID", derive_port),
        )
        return source._replace(
            process_id=f"{source.process_id} {environ.text('PALS_APID')}",
            may_be_echo=JOB_ID not in values,  # on Cray machines srun and Flux set PALS_* too
        )

    def fake(self, rank: FakeRank) -> Mapping[str, object]:
        return {"PBS_NODEFILE": rank.host_file(), "PALS_APID": f"app-{rank.job_id}"}


def _master(environ: Environment) -> Value[str] | None:
    size = environ.text("PMI_SIZE") or environ.text("WORLD_SIZE")
    if size and size == environ.text("PALS_LOCAL_SIZE"):
        return None  # on one node, whichever it is
    if os.path.isfile(environ.text("PALS_APINFO") or ""):
        return environ.derive(MASTER_ADDR, "PALS_APINFO", _host_of_rank_0)
    # Only a guess: this lists the job's hosts, of which a launch may use any.
    return environ.derive(MASTER_ADDR, "PBS_NODEFILE", lambda path: first_hosts_in_file(path)[0])


def _host_of_rank_0(path: str) -> str:
    def read(layout: str, offset: int) -> tuple[Any, ...]:
        file.seek(offset)
        return struct.unpack(layout, file.read(struct.calcsize(layout)))

    try:
        with open(path, "rb") as file:
            *_, ranks_offset, _, node_size, nodes_offset, _ = read(_HEADER, 0)
            node = read(_RANK, ranks_offset)[2]
            name = read(_NODE, nodes_offset + node * node_size)[1]
        return listed_host(name.partition(b"\0")[0].decode())
    except (OSError, OverflowError, ValueError, struct.error):
        raise ValueError("does not tell rank 0's host. Name the master in MASTER_ADDR") from None
