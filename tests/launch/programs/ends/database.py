"""An extension's object that a log handler keeps alive."""

import logging
import sqlite3


class Handler(logging.Handler):
    def emit(self, record): ...


logging.root.addHandler(Handler())
database = sqlite3.connect("database")  # closing it removes its log
database.executescript("pragma journal_mode=wal; create table t(a)")
