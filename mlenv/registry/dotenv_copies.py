"""Finding what python-dotenv's own `load_dotenv()` has copied from `.env` into `os.environ`.

A copy leaves no trace, and a laptop's RANK=0 and WORLD_SIZE=1 would pass for the program's own
choice. So a copy counts as the file's, and a rank or size that the launcher contradicts is an
error: see `conflicts.py`.
"""

from __future__ import annotations

from collections.abc import Collection

from mlenv.core.fields import IDENTITY, WORLD
from mlenv.core.values import Value, Values
from mlenv.detection.torchrun import Torchrun
from mlenv.registry.resolution import Variables


def find_copies(variables: Variables, dotenv: Values, meant: Collection[str]) -> Values:
    """Return the file's values that the program has put into `os.environ`.

    `meant` has the variables that mlenv wrote in a parent process.
    """
    at_start = variables.at_start
    has_agent = any(map(at_start.text, Torchrun.markers))

    def is_programs(variable: str) -> bool:
        return variables.is_changed(variable) and variable not in meant

    def is_copy(value: Value[object]) -> bool:
        variable = value.variable
        if value.field not in IDENTITY and at_start.text(variable) and not has_agent:
            return False  # it has replaced the user's own, and the last write wins
        return is_programs(variable) and variables.inherited.text(variable) == value.text

    copies = dotenv.where(is_copy)
    if not any(is_programs(field.variable) and field not in copies for field in WORLD):
        return copies
    # The program has made a world of its own, whose variables may be the file's by chance: every
    # job has a rank 0. Torch's agent, in a process that it has forked, has set the endpoint too.
    is_agents = any(map(is_programs, Torchrun.markers))
    return copies.without(Torchrun.table if is_agents else IDENTITY)
