"""For mypy: each `ignore` marks an error that it must find."""

import enum
from pathlib import Path
from typing import Literal

from typing_extensions import assert_type

from mlenv import Variable, declare
from mlenv.core import fields
from mlenv.core.values import Environment, known
from mlenv.registry.caching import getter
from mlenv.registry.current import current


class Mode(enum.Enum):
    FAST = 1


def size(text: str) -> tuple[int, int]:
    return 1, len(text)


assert_type(declare("A", float, default=3e-4), Variable[float])
assert_type(declare("A", float, default=1).get(), float)
assert_type(declare("A", int).get_optional(), int | None)
assert_type(declare("A", bool, default=False).get(), bool)
assert_type(declare("A", str, default=None).get(), str | None)
assert_type(declare("A", Path, default=None).get(), Path | None)
assert_type(declare("A", Mode, default=Mode.FAST).get(), Mode)
assert_type(declare("A", list[int], default=[]).get(), list[int])
assert_type(declare("A", size).get(), tuple[int, int])
assert_type(declare("A", tuple[int, str]).get(), tuple[int, str])
declare("A", Literal["a", "b"], default="a")
declare("A", int).set("1")  # type: ignore


@getter
def miswired() -> int:
    return current().get(fields.MASTER_ADDR)  # type: ignore


def never_none() -> int:
    return current().get_optional(fields.RANK)  # type: ignore


assert_type(miswired(), int)
known(fields.RANK, "0", "")  # type: ignore
Environment({}).derive(fields.RANK, "X", str.lower)  # type: ignore
