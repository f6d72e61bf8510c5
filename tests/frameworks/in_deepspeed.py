"""Under DeepSpeed's launcher."""

import os

import torch.distributed as dist
from checker import check, env, numbers

expected = int(os.environ["RANK"]), 2, int(os.environ["LOCAL_RANK"])
assert numbers() == expected and (env.get_local_world_size(), env.get_num_nodes()) == (2, 1)

dist.init_process_group("gloo")  # DeepSpeed's own would compile a C++ extension first
check(*expected)
