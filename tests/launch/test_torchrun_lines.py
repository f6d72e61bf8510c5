"""The flags of torchrun lines from public repositories and tutorials, with our hosts and sizes."""

import shlex

import pytest
from support import WARM_RUN, free_port, script

SHOW = "import os, sys; print('place', os.environ['RANK'], os.environ['WORLD_SIZE'], *sys.argv[1:])"
# Each starts two ranks.
ONE_NODE = [
    "--standalone --nproc_per_node=2 train.py",
    "--standalone --nnodes=1 --nproc-per-node 2 train.py",
    "--nnodes=1:1 --nproc_per_node=2 --rdzv_id=100 --rdzv_backend=c10d --rdzv_endpoint=localhost:0 "
    "--max-restarts=0 --monitor-interval 5 train.py",
    "--nproc 2 --nnode=1 --node_r 0 --master_addr 127.0.0.1 --mod train",
    "-mn 2 -- train",
    "--nproc_per_node=2 --max_restarts=2 train.py",
    "--nnodes=1 --nproc_per_node=2 --max_restarts=2 --rdzv_id=one --rdzv_backend=c10d "
    "--rdzv_endpoint=127.0.0.1:{port} train.py",
    "--nproc_per_node=2 --nnodes=1 --rdzv_backend=c10d --rdzv_endpoint=localhost:{port} "
    "--max_restarts=0 --tee=3 train.py",
    "--nnodes=1 --nproc_per_node=2 --max_restarts=0 --master_port={port} --rdzv_id=100 "
    "--rdzv_backend=c10d train.py",
    "--standalone --nnodes=1 --nproc_per_node=2 --rdzv_backend c10d "
    "--rdzv_endpoint=localhost:{port} train.py",
    "--nproc_per_node=2 --rdzv_backend c10d --rdzv-id 7 --rdzv-endpoint=localhost:0 train.py",
    "--nnodes=1:1 --nproc_per_node=2 --rdzv-backend=static --rdzv-endpoint=127.0.0.1:{port} "
    "--master-addr=127.0.0.1 train.py",
    "--standalone --virtual-local-rank --nproc-per-node=2 -m -- train",
    "--standalone --local_addr=127.0.0.1 --nnodes=1 --nproc_per_node=2 --max_restarts=1 train.py",
    "--standalone --nnodes=1 --nproc_per_node=2 --local_addr=127.0.0.1 --local-ranks-filter=0,1 "
    "--role=rank --tee=3 -m train",
    "--standalone --nproc_per_node=2 --log-dir logs --redirects 3 --tee 3 --module train",
]
# Each runs on two nodes, of one rank each.
TWO_NODES = [
    "--rdzv_backend c10d --rdzv_endpoint localhost:{port} --nnodes 2 --nproc_per_node 1",
    "--nproc_per_node 1 --nnodes 2 --rdzv_endpoint 127.0.0.1:{port} --rdzv_backend c10d "
    "--max_restarts 0 --tee 3",
    "--nnodes=2 --rdzv_backend c10d --nproc_per_node=1 --rdzv_id 4711 "
    "--rdzv_endpoint=localhost:{port} --rdzv_conf=is_host={is_first:d}",
    "--nproc_per_node 1 --nnodes 2 --node_rank {node} --rdzv_endpoint localhost:{port} "
    "--rdzv_backend c10d --rdzv_conf=is_host={is_first} --max_restarts 0 --tee 3",
    "--nproc_per_node=1 --nnodes=2 --rdzv_backend=c10d --rdzv_endpoint=localhost:{port} "
    "--rdzv_id=job --rdzv_conf=read_timeout=600,join_timeout=300",
    "--nnodes 2:2 --nproc-per-node 1 --rdzv_id=12347 --rdzv_backend=static "
    "--rdzv_endpoint=localhost:{port} --node_rank={node} --rdzv_conf=read_timeout=420",
    "--nproc_per_node=1 --nnodes=2 --node_rank=0 --rdzv_backend=c10d "
    "--rdzv_endpoint=127.0.0.1:{port} --max_restarts=0",
    "--nnodes=2 --node_rank={node} --master_addr=127.0.0.1 --nproc_per_node=1 --max_restarts=0 "
    "--master_port={port}",
    "--nnodes=2 --nproc_per_node=1 --node_rank={node} --master_addr=127.0.0.1 --master_port={port} "
    "--local_addr=127.0.0.1 --rdzv_backend=static --rdzv_endpoint=127.0.0.1:{port}",
    "--nnodes=1:2 --nproc-per-node=1 --max-restarts=2 --rdzv-backend=c10d "
    "--rdzv-endpoint=localhost:{port} --rdzv-id=demo",
]


def places(*jobs):
    lines = "".join(job.succeeds() for job in jobs).splitlines()
    return sorted(line.partition("place ")[2] for line in lines if "place " in line)


@pytest.mark.parametrize("line", ONE_NODE)
def test_one_node(processes, line):
    script(SHOW, "train.py")
    words = (*shlex.split(line.format(port=free_port())), "--n", "--log_dir=a_b")
    variables = {"CUDA_VISIBLE_DEVICES": "-1,-1"}
    job = processes.start("mlenv", "run", "--start_method=fork", *words, variables=variables)
    assert places(job) == [f"{rank} 2 --n --log_dir=a_b" for rank in (0, 1)]


@pytest.mark.parametrize("line", TWO_NODES)
def test_two_nodes(processes, line):
    program = script(SHOW)
    port = free_port()
    lines = [f"{WARM_RUN} {line}".format(port=port, node=n, is_first=n == 0) for n in (0, 1)]
    assert places(*[processes.start(*each.split(), program) for each in lines]) == ["0 2", "1 2"]
