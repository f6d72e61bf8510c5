"""Copies `.env` to the environment as many programs do, then prints its topology."""

import sys

import dotenv

from mlenv import env

dotenv.load_dotenv(".env", override=sys.argv[1] == "True")
found = env.topology()
print(found.rank, found.world_size, found.local_rank, found.master_addr)
