"""Archives that a module, a signal handler and a log handler keep alive, and a database."""

import logging
import signal
import sqlite3
import zipfile


class Handler(logging.Handler):
    def emit(self, record): ...


def archive(name):
    opened = zipfile.ZipFile(name, "w")
    opened.writestr("name", "text")
    return opened


sqlite3.kept = archive("module.zip")
own = archive("own.zip")
signal.signal(signal.SIGUSR1, lambda *_: own)
logging.root.addHandler(Handler())
database = sqlite3.connect("database")  # closing it removes its log
database.executescript("pragma journal_mode=wal; create table t(a)")
