"""Pickles each of mlenv's objects that may end up in a checkpoint, into a file of its own."""

import pickle
from pathlib import Path

import mlenv
from mlenv import env

with env.init() as ctx:
    items = {"topology": env.topology(), "context": ctx}
if hasattr(env, "declare"):
    items["variable"] = env.declare("LR", float, default=0.5)
for name, item in items.items():
    Path(name).write_bytes(pickle.dumps(item))
print(mlenv.__version__)
