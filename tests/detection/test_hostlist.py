import random
import subprocess
import tracemalloc

import pytest
from support import CLUSTER, captured

from mlenv import ConfigError, env
from mlenv.detection import hostlist


def master(nodelist):
    return env.resolve(captured("srun-block", 1, SLURM_STEP_NODELIST=nodelist)).master_addr


@pytest.mark.parametrize(
    ("nodelist", "first"),
    [
        ("r[1-2]n[01-02]", "r1n01"),
        ("gpu[1-2]-ib", "gpu1-ib"),
        ("a[1-2],b[3-4]-ib", "a1"),
        ("solo,a[1-2]", "solo"),
        ("n[098-101,7].example", "n098.example"),
        ("10.0.0.[4-9]", "10.0.0.4"),
    ],
)
def test_first_host(nodelist, first):
    assert master(nodelist) == first


@pytest.mark.parametrize(
    "nodelist",
    ["oak[01", "oak01]", "a[1,[2]]", "a[]", "a[3-1]", "a[x]", "a[1-]", ",", "a1,b[2", "a/b"],
)
def test_a_malformed_list_names_its_variable(nodelist):
    with pytest.raises(ConfigError, match="SLURM_STEP_NODELIST"):
        master(nodelist)


def test_hosts_come_in_slurms_order():
    assert list(hostlist.hosts("a[1-2]b[3-4]c[09,10]-ib,solo"))[:5] == [
        "a1b3c09-ib",
        "a1b3c10-ib",
        "a2b3c09-ib",
        "a2b3c10-ib",
        "a1b4c09-ib",
    ]


def test_the_longest_list_is_read():
    assert master("n[1-100000]") == "n1"
    assert hostlist.position_of("n100000", "n[1-100000]") == 99_999


@pytest.mark.parametrize(
    "nodelist", ["n[1-100000],solo", "a[1-400]b[1-400]", "n[1-1000000000]x[0-9999999999999999999]"]
)
def test_a_longer_list_is_refused_before_it_is_expanded(nodelist):
    master("warm[1-2]")
    tracemalloc.start()
    try:
        with pytest.raises(ConfigError, match=r"SLURM_STEP_NODELIST.*over 100,000 hosts"):
            master(nodelist)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1 << 20


def test_task_counts():
    assert [hostlist.tasks_on_node("3(x2),1,4(x99997)", n) for n in range(4)] == [3, 3, 1, 4]


@pytest.mark.parametrize(
    "counts", ["3(x2", "3(2)", "x", "3,,1", "2(x2)", "1,1,0", "4(x1000000000)"]
)
def test_bad_task_counts(counts):
    with pytest.raises(ConfigError, match="SLURM_STEP_TASKS_PER_NODE"):
        env.resolve(captured("srun-block", 5, SLURM_STEP_TASKS_PER_NODE=counts))


def random_nodelist(rng):
    def span():
        first, width = rng.choice([0, 1, 8, 9, 98, 997]), rng.randint(1, 4)
        return f"{first:0{width}}" + rng.choice(["", f"-{first + rng.randint(0, 3):0{width}}"])

    def entry():
        # Slurm 22.05 refuses text after the last bracket, so test_first_host covers that.
        names = rng.sample(["n", "gpu-", "r2c", "x.y"], rng.randint(1, 3))
        spans = [",".join(span() for _ in range(rng.randint(1, 2))) for _ in names]
        plain = rng.random() < 0.2
        return names[0] + "7" if plain else "".join(map("{}[{}]".format, names, spans))

    return ",".join(entry() for _ in range(rng.randint(1, 3)))


@pytest.mark.cluster
def test_expansion_equals_scontrols(cluster):
    rng = random.Random(2)
    nodelists = [random_nodelist(rng) for _ in range(300)]
    loop = 'for list; do echo $(scontrol show hostnames "$list"); done'
    command = [CLUSTER, "run", "login", "sh", "-c", loop, "sh", *nodelists]
    lines = subprocess.check_output(command, text=True, timeout=120).splitlines()
    for nodelist, line in zip(nodelists, lines, strict=True):
        assert list(hostlist.hosts(nodelist)) == line.split(), nodelist


def test_damaged_lists_give_an_answer_or_a_config_error():
    rng = random.Random(3)
    outcomes = set()
    for _ in range(1000):
        text = list(random_nodelist(rng))
        text[rng.randrange(len(text))] = rng.choice("[],-x 9²")
        try:
            outcomes.add(type(master("".join(text))))
        except ConfigError as error:
            outcomes.add(type(error))
    assert outcomes == {str, ConfigError}
