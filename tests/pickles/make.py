"""Pickles each of mlenv's objects that may end up in a checkpoint, into the working directory.

For a new release, run this in a new folder beside the others, named after the release:

    python - < ../make.py

A `Variable` records the file that declared it, so this keeps your own paths out of the pickle.
"""

import pickle
from pathlib import Path

from mlenv import env

with env.init() as ctx:
    items = {"topology": env.topology(), "context": ctx}
items["variable"] = env.declare("LR", float, default=0.5)
for name, item in items.items():
    Path(f"{name}.pickle").write_bytes(pickle.dumps(item))
