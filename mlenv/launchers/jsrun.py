"""LSF's jsrun."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from mlenv.fields import (
    JOB_ID,
    LOCAL_RANK,
    LOCAL_WORLD_SIZE,
    MASTER_ADDR,
    RANK,
    WORLD_SIZE,
)
from mlenv.launchers.base import (
    RankLauncher,
    Source,
)
from mlenv.launchers.formats import first_hosts_in_file
from mlenv.values import Environment

if TYPE_CHECKING:
    from mlenv.launchers.fake_rank import FakeRank


class Jsrun(RankLauncher):
    name = "jsrun"
    markers = ("JSM_NAMESPACE_RANK",)
    table = {
        RANK: "JSM_NAMESPACE_RANK",
        LOCAL_RANK: "JSM_NAMESPACE_LOCAL_RANK",
        WORLD_SIZE: "JSM_NAMESPACE_SIZE",
        LOCAL_WORLD_SIZE: "JSM_NAMESPACE_LOCAL_SIZE",
        JOB_ID: "LSB_JOBID",
    }
    also_reads = ("LSB_DJOB_RANKFILE",)
    prefixes = ("JSM_",)

    def detect(self, environ: Environment) -> Source:
        master = None
        if environ.text("JSM_NAMESPACE_LOCAL_SIZE") != environ.text("JSM_NAMESPACE_SIZE"):
            # The first line is the launch node, which runs no rank.
            master = environ.derive(
                MASTER_ADDR, "LSB_DJOB_RANKFILE", lambda path: first_hosts_in_file(path)[-1]
            )
        return self.source(environ.read_table(self.table), master)

    def fake(self, rank: FakeRank) -> Mapping[str, object]:
        return {"LSB_DJOB_RANKFILE": rank.host_file("login")}
