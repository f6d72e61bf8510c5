"""A `Context` that 0.1.0 or 0.2.0 has pickled looks for its class in `mlenv.group.session`."""

import sys

from mlenv.runtime import session

sys.modules[f"{__name__}.session"] = session  # as `os` does for `os.path`
