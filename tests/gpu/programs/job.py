"""job.py CASE [ARGUMENT]: one job, on gloo or, with DEVICE=cuda, on NCCL and a single GPU.

A fault comes in the first attempt only, on the last rank.
"""

import contextlib
import ctypes
import json
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

RANK = int(os.environ.get("RANK", 0))
SIZE = int(os.environ.get("WORLD_SIZE", 1))
IS_FIRST_ATTEMPT = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
IS_FAULTY = IS_FIRST_ATTEMPT and RANK == SIZE - 1
IS_ON_GPU = os.environ["DEVICE"] == "cuda"
LONG = float(os.environ.get("LONG", 0))
os.environ["NCCL_HOSTID"] = f"host{RANK}"  # or NCCL would refuse two ranks on one GPU

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

DEVICE = torch.device("cuda", 0) if IS_ON_GPU else torch.device("cpu")
BACKEND = "nccl" if IS_ON_GPU else "gloo"
KEPT = []  # an old gloo can deadlock if its group is destroyed while it frees a tensor


def one():
    KEPT.append(torch.ones(1, device=DEVICE))
    return KEPT[-1]


def meet(group=None):
    total = one()
    dist.all_reduce(total, group=group)
    return total.item()


def read_shard():
    time.sleep(600)  # asleep


@contextlib.contextmanager
def plain_group(**options):
    if IS_ON_GPU:
        torch.cuda.set_device(DEVICE)
    dist.init_process_group(BACKEND, **options)
    meet()
    yield
    meet()
    dist.destroy_process_group()
    if RANK == 0:
        print("done")


def mlenvs_group(**options):
    from mlenv import env

    return env, env.init(device=DEVICE, **options)


# Healthy


def shares():
    with plain_group():
        assert meet() == SIZE


def ddp(binding=""):
    with plain_group(**({"device_id": DEVICE} if binding and IS_ON_GPU else {})):
        torch.manual_seed(RANK)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1).to(DEVICE))
        KEPT.append(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(10):
            optimizer.zero_grad()
            loss = model(torch.randn(4, 8).to(DEVICE)).square().mean()
            loss.backward()
            optimizer.step()
        if RANK == 0:
            print("loss", loss.item())


def three_inits():
    for _ in range(3):
        env, session = mlenvs_group()
        with session:
            assert meet() == SIZE
    env.print_master("done")


def values():
    env, session = mlenvs_group()
    with session:
        for device in ("cpu", DEVICE):
            own = torch.tensor([RANK + 1.0], device=device)
            assert env.all_reduce({"x": own}, "sum")["x"].tolist() == [3]
            gathered = env.all_gather(own)
            assert [(each.item(), each.device) for each in gathered] == [
                (n, own.device) for n in (1, 2)
            ]
            assert env.broadcast(own, 1).item() == 2
        env.print_master("done")


def master_first():
    env, session = mlenvs_group(timeout=LONG / 2)
    with session:
        with env.master_first():
            time.sleep(LONG * (RANK == 0))
        assert meet() == SIZE
        env.print_master("done")


def captured(meanwhile):
    """Return a graph of one all-reduce, and its result. On the CPU, a stand-in does nothing."""
    total = one()
    if not IS_ON_GPU:
        torch.cuda.CUDAGraph = type("CUDAGraph", (), {"replay": lambda _: total.fill_(SIZE)})
        meanwhile()
        return torch.cuda.CUDAGraph(), total
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total.fill_(1)
        dist.all_reduce(total)
        meanwhile()
    return graph, total


def captures_while_asked():
    def wait_for_status():
        Path(f"capturing-{RANK}").touch()
        while not Path("asked").exists():
            time.sleep(1)  # long enough for the watch to look at the recorder

    with plain_group():
        graph, total = captured(wait_for_status)
        graph.replay()
        assert total.item() == SIZE
        del graph  # NCCL cannot destroy its group before


def replays():
    with plain_group():
        graph, total = captured(bool)
        for _ in range(int(LONG / 0.05)):
            graph.replay()
            assert total.item() == SIZE
            time.sleep(0.05)
        del graph


def spawns():
    from mlenv import env

    one().item()  # which starts CUDA
    assert env.spawn(lambda: env.get_device().type, 1) == [DEVICE.type]
    print("done")


# Crashes


def out_of_memory():
    torch.empty(2**50, dtype=torch.uint8, device=DEVICE)


def bad_index():
    one()[torch.tensor([5], device=DEVICE)].item()  # on a GPU, a device-side assert


def crashes(how):
    faults = {
        "exception": lambda: {}["label"],
        "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "memory": out_of_memory,
        "assert": bad_index,
    }
    with plain_group():
        if IS_FAULTY:
            faults[how]()
        meet()


def crashes_beside_a_deaf_rank():
    """Rank 0 has a handler for SIGTERM, and never comes to run it."""
    if not IS_FIRST_ATTEMPT:
        old = [Path(f"pid-{rank}").read_text() for rank in range(SIZE)]
        assert not any(Path("/proc", pid).exists() for pid in old), "an old rank is still there"
    else:
        Path(f"pid-{RANK}").write_text(str(os.getpid()))
    signal.signal(signal.SIGTERM, lambda *_: None)
    with plain_group():
        if IS_FAULTY:
            raise KeyError("label")
        if IS_FIRST_ATTEMPT and not IS_ON_GPU:  # gloo would notice. NCCL on one node need not
            ctypes.CDLL(None).system(b"sleep 600")
        meet()


# Stalls


def sleeps():
    with plain_group():
        if IS_FAULTY:
            read_shard()
        meet()


def mismatches():
    with plain_group():
        total = one()
        if IS_FAULTY:
            dist.barrier()  # the other collective
        else:
            dist.broadcast(total, SIZE - 1)
        total.item()


def mesh():
    from torch.distributed.device_mesh import init_device_mesh

    with plain_group():
        grid = init_device_mesh(DEVICE.type, (2, 2), mesh_dim_names=("dp", "tp"))
        for is_late in (False, IS_FAULTY):  # NCCL connects a group in its first collective
            if is_late:
                read_shard()
            meet(grid.get_group("tp"))
            meet(grid.get_group("dp"))


def pipeline():
    with plain_group():
        for is_late in (False, IS_FAULTY):
            if is_late:
                read_shard()
            data = one()
            dist.send(data, 0) if RANK else dist.recv(data, 1)
            data.item()


def times_out():
    with plain_group():
        group = dist.new_group(timeout=timedelta(seconds=LONG))
        meet(group)
        if IS_FAULTY:
            read_shard()
        meet(group)


# Settings


def settings(when):
    """Print whether the two keys of .env are in effect, or which one init() has refused."""
    from mlenv import env

    if when == "after":
        torch.cuda.is_available()
    try:
        env.init()
    except env.ConfigError as error:
        print(json.dumps({"refused": str(error)}))
        return
    found = {name: os.environ.get(name) for name in sys.argv[3:]}
    if IS_ON_GPU and torch.cuda.is_available():
        one()
        found["split"] = torch.cuda.memory_stats()["max_split_size"]
    print(json.dumps(found | {"has gpu": torch.cuda.is_available()}))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:3])
