"""The standard variables, set by hand or by a launcher that leaves no mark of its own."""

from __future__ import annotations

from mlenv.fields import (
    NODE_RANK,
    STANDARD,
    WORLD,
    WORLD_SIZE,
)
from mlenv.launchers.base import (
    Launcher,
    Source,
)
from mlenv.values import Environment


class Plain(Launcher):
    name = "env"
    table = {field: field.variable for field in (*STANDARD, NODE_RANK)}
    is_plain = True

    def detect(self, environ: Environment) -> Source:
        values = environ.read_table(self.table)
        defines_world = values.has(*WORLD)
        if not defines_world or values[WORLD_SIZE].text in ("1", environ.text("LOCAL_WORLD_SIZE")):
            values = values.only(STANDARD)  # NODE_RANK is then about some other world
        return Source(values, self, why="RANK and WORLD_SIZE are set", defines_world=defines_world)
