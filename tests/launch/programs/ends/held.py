"""Archives that a module, a signal handler and a log handler keep alive."""

import logging
import signal

import holder


class Handler(logging.Handler): ...


holder.kept = holder.archive("module.zip")
own = holder.archive("own.zip")
signal.signal(signal.SIGUSR1, lambda *_: own)
logging.root.addHandler(Handler())
