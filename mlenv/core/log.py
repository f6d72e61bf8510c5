"""The debug log, which tells each step of start-up, meeting, restart and stop."""

from __future__ import annotations

import os
import sys
import time

from mlenv.core.printing import say
from mlenv.core.secrets import mask
from mlenv.core.wording import on_one_line

VARIABLE = "MLENV_DEBUG"
_OFF = ("", "0", "false", "no", "off")


def debug(message: str, *arguments: object) -> None:
    """Tell a step to the logger `mlenv`, and print it on stderr if `MLENV_DEBUG` is set.

    The arguments fill the message as in `logging`. None may be a secret: a value from `.env`, of a
    declared variable or from a command line. Do not call this in a signal handler.
    """
    is_printed = os.environ.get(VARIABLE, "").strip().lower() not in _OFF
    # Importing `logging` would slow `import mlenv`. Without it, no handler can be listening.
    has_logging = "logging" in sys.modules
    if not is_printed and not has_logging:
        return
    text = on_one_line(mask(message % arguments if arguments else message))
    if has_logging:
        import logging

        logging.getLogger("mlenv").debug("%s", text, stacklevel=2)
    if is_printed:
        say(f"mlenv[{os.getpid()}] {time.strftime('%H:%M:%S')} {text}")
