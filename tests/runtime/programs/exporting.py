"""Checks what init() exports and takes back, and the order in master_first()."""

import os
import socket
import time
from pathlib import Path

from mlenv import env

before = dict(os.environ)
with env.init() as ctx:
    assert os.environ["LOCAL_RANK"] == str(ctx.rank) and "INIT_METHOD" not in os.environ
    assert env.topology().sources["local_rank"] == "the roll call"
    assert (env.get_local_world_size(), env.get_num_nodes()) == (2, 1)
    os.environ["RANK"] = "7"
    assert env.get_rank() == env.topology().rank == ctx.rank
    os.environ["RANK"] = str(ctx.rank)
    for local in (False, True):
        with env.master_first(local):
            if ctx.is_master:
                time.sleep(0.2)
                Path(f"data-{local}").touch()
            assert Path(f"data-{local}").exists()
assert dict(os.environ) == before
if ctx.is_master:
    socket.create_server(("127.0.0.1", ctx.master_port)).close()
