"""An extension's object that a hook in a preloaded module keeps alive."""

import json
import sqlite3

json.JSONEncoder.default = lambda *_: database
database = sqlite3.connect("database")  # closing it removes its log
database.executescript("pragma journal_mode=wal; create table t(a)")
