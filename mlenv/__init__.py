"""mlenv tells a PyTorch process who it is in a distributed job. `mlenv.env` holds the API.

PYTEST_DONT_REWRITE: or pytest would warn whenever mlenv is imported before its plugin loads.
"""

from typing import TYPE_CHECKING

from mlenv import env as env
from mlenv.core import RELEASE

__version__ = RELEASE

if TYPE_CHECKING:
    from mlenv.env import *  # noqa: F403
else:
    __all__ = ["env", *env.__all__]

    def __getattr__(name):
        if name not in env.__all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        item = getattr(env, name)
        globals()[name] = item  # so that Python finds it by itself from now on
        return item

    def __dir__():
        return __all__
