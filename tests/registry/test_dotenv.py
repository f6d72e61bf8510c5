import os
import random
import threading
import warnings
from pathlib import Path
from unittest import mock

import dotenv
import pytest
from support import PYTHON, captured, script

from mlenv import ConfigError, env
from mlenv.core import process
from mlenv.registry import dotenv_file
from mlenv.registry.state import State, state

PROGRAMS = Path(__file__).with_name("programs")
CLEAN = "MASTER_ADDR=alpha\nMASTER_PORT=1234\n"
LAPTOP = (
    "RANK=0\nLOCAL_RANK=0\nWORLD_SIZE=1\nLOCAL_WORLD_SIZE=1\nMASTER_ADDR=localhost\n"
    "INIT_METHOD=tcp://127.0.0.1:99\n"
)


def write(content, path=".env"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())


@pytest.mark.parametrize(
    "content",
    [
        *(
            CLEAN.encode(name)
            for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
        ),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "export MASTER_ADDR='alpha' # why\n\n  MASTER_PORT = \"1234\"",
        "MASTER_PORT=1\nRANK=\nWORLD_SIZE\nLOCAL_RANK=-1\n" + CLEAN,
        "BASE=123\nMASTER_ADDR=${UNSET:-alpha}\nMASTER_PORT=${BASE}4",
        "source other.sh\n[section]\nif [ -n x ]; then\nKEY='one\nRANK=7\ntwo'\n" + CLEAN,
        'UNCLOSED="quote\n' + CLEAN + 'LATER="value"\n',
        b"# caf\xe9\n" + CLEAN.encode(),
    ],
)
def test_every_spelling_reads_like_the_clean_file(content, caplog):
    write(content)
    assert (env.get_master_addr(), env.get_master_port()) == ("alpha", 1234)
    assert env.get_rank_optional() is None
    assert not caplog.records


@pytest.mark.parametrize(
    "line", ["MASTER_PORT=x", 'MASTER_PORT="12', "MASTER_PORT: 12", "MASTER_PORT 12"]
)
def test_a_bad_value_names_file_and_line(line):
    write(f"# note\n\n\n{line}\nSECRET=hunter2\n")
    with pytest.raises(ConfigError, match=r"MASTER_PORT=.*\.env:4") as caught:
        env.get_master_port()
    assert env.get_rank() == 0
    assert "hunter2" not in str(caught.value) + env.explain()


@pytest.mark.parametrize(
    "content",
    [
        "#" * (2**20 + 1),
        "RANK=0\nA=xx\n" + "A=${A}${A}\n" * 40,
        "RANK=0\nA=" + "x" * 500_000 + "".join(f"\nB{n}=${{A}}${{A}}" for n in range(20_000)),
    ],
    ids=["size", "growth", "sum"],
)
def test_over_a_mebibyte_is_refused(content):
    write(content)
    with pytest.raises(ConfigError, match="1 MiB"):
        env.get_rank()


def test_it_beats_derived_values_and_yields_to_the_environment():
    write(CLEAN + "SECRET=1")
    os.environ.update(captured("srun-block", 1, MASTER_ADDR="beta"))
    before = dict(os.environ)
    assert (env.get_master_addr(), env.get_master_port()) == ("beta", 1234)
    assert env.topology().sources["master_port"] == ".env:2"
    assert dict(os.environ) == before


def test_it_can_hold_what_hand_started_ranks_share():
    write(CLEAN + "WORLD_SIZE=2\nLOCAL_WORLD_SIZE=2")
    os.environ["RANK"] = "1"
    topology = env.topology()
    assert (topology.rank, topology.world_size, topology.local_rank) == (1, 2, 1)


def test_it_holds_settings():
    write("MLENV_LAUNCHER=slurm")
    os.environ.update(captured("srun-block", 1, RANK="0", WORLD_SIZE="1"))
    assert (env.get_rank(), env.get_world_size()) == (1, 6)


@pytest.mark.parametrize("loader", ["found", "loaded", "overriding", "copied"])
def test_it_cannot_make_each_task_a_world_of_one(loader):
    write("MLENV_LAUNCHER=none")
    assert env.get_world_size() == 1
    os.environ.update(captured("srun-block", 3))
    LOADERS[loader]()
    choices = r"none \(from .env:1\) .*MLENV_LAUNCHER=slurm .*MLENV_LAUNCHER=none"
    for read in (env.get_rank, env.get_world_size, env.is_master, env.init):
        with pytest.raises(ConfigError, match=choices):
            read()


@pytest.mark.parametrize("loader", ["found", "loaded", "overriding", "copied"])
@pytest.mark.parametrize("name", ["none", "slurm"])
def test_torchruns_ranks_win_over_its_launcher_setting(name, loader):
    write(f"MLENV_LAUNCHER={name}")
    os.environ.update(captured("srun-torchrun", 3))
    LOADERS[loader]()
    assert (env.get_rank(), env.get_world_size()) == (3, 4)
    assert f"warning: ignoring MLENV_LAUNCHER={name} (from .env:1)" in env.explain()


def test_the_environments_launcher_setting_wins_even_if_the_file_repeats_it(processes):
    write("MLENV_LAUNCHER=none")
    variables = captured("torchrun-static", 3, MLENV_LAUNCHER="none")
    output = processes.python("import mlenv; print(mlenv.get_world_size())", **variables).succeeds()
    assert output == "1\n"


def test_it_is_cached_until_reset():
    write(CLEAN)
    assert env.get_master_port() == 1234
    write("MASTER_PORT=99")
    os.environ["UNRELATED"] = "1"
    assert env.get_master_port() == 1234
    env.reset()
    assert env.get_master_port() == 99


@pytest.mark.parametrize(
    ("git", "found"), [(None, 1234), (".git", 1234), ("a/.git", None), ("a/b/.git", None)]
)
def test_the_search_climbs_no_further_than_a_checkouts_root(git, found):
    write(CLEAN)
    Path("a/b/.env").mkdir(parents=True)  # a virtual environment, say
    if git:
        write("gitdir: elsewhere", git)
    os.chdir("a/b")
    assert env.get_master_port_optional() == found


@pytest.mark.parametrize(
    ("variable", "text", "found"),
    [
        ("MLENV_DOTENV", "", None),
        ("MLENV_DOTENV", "other", 99),
        ("PYTHON_DOTENV_DISABLED", "True", None),
    ],
)
def test_choosing_the_file(variable, text, found):
    write(CLEAN)
    write("MASTER_PORT=99", "other")
    os.environ[variable] = text
    assert env.get_master_port_optional() == found


def test_a_named_file_must_exist():
    env.load_dotenv()
    with pytest.raises(ConfigError, match="absent"):
        env.load_dotenv(Path("absent"))
    os.environ["MLENV_DOTENV"] = "absent"
    with pytest.raises(ConfigError, match="MLENV_DOTENV"):
        env.get_rank()


@pytest.mark.parametrize(("override", "port", "key"), [(False, 99, "old"), (True, 1234, "new")])
def test_load_dotenv_exports_every_key(override, port, key):
    write(CLEAN + "KEY=new\nOTHER=x", "settings")
    os.environ.update(MASTER_PORT="99", KEY="old")
    before = dict(os.environ)
    env.load_dotenv("settings", override=override)
    assert (env.get_master_port(), os.environ["KEY"], os.environ["OTHER"]) == (port, key, "x")
    env.set_master_addr("beta")  # loading is no assignment
    env.reset()
    assert dict(os.environ) == before


def test_load_dotenv_of_a_bad_file_changes_nothing():
    write("KEY=1\nMASTER_ADDR=alpha\nMASTER_PORT=70000", "settings")
    before = dict(os.environ)
    with pytest.raises(ConfigError, match="settings:3"):
        env.load_dotenv("settings")
    assert dict(os.environ) == before
    assert env.get_master_addr_optional() is None


LOADERS = {
    "found": lambda: None,
    "loaded": env.load_dotenv,
    "overriding": lambda: env.load_dotenv(override=True),
    "copied": lambda: dotenv.load_dotenv(".env"),
}


@pytest.mark.filterwarnings("ignore:mlenv. ignoring")
@pytest.mark.parametrize("loader", ["found", "loaded", "overriding"])
@pytest.mark.parametrize("rank", [0, 3])
@pytest.mark.parametrize(
    "name",
    ["srun-block", "srun-torchrun", "torchrun-static", "openmpi5-multi-host", "hydra-pmi-port"],
)
def test_a_laptop_file_does_not_touch_a_real_job(name, rank, loader):
    write(LAPTOP)
    os.environ.update(captured(name, rank))
    LOADERS[loader]()
    expected = env.resolve(captured(name, rank))
    if expected.world_size is None:  # nothing says yet that there are several nodes
        assert (env.get_rank(), env.get_world_size_optional()) == (rank, None)
    else:
        assert env.topology() == expected


@pytest.mark.parametrize("loader", ["found", "loaded", "overriding"])
def test_a_laptop_file_gives_plain_ranks_no_local_rank(loader):
    write("RANK=0\nLOCAL_RANK=0\nWORLD_SIZE=1")
    os.environ.update(RANK="0", WORLD_SIZE="4")
    LOADERS[loader]()
    assert (env.get_rank(), env.get_world_size(), env.get_local_rank_optional()) == (0, 4, None)


def test_ignoring_loopback_warns():
    write("MASTER_ADDR=127.0.0.1")
    os.environ.update(captured("srun-block", 1))
    assert env.get_master_addr() == "node01"
    assert "warning: ignoring MASTER_ADDR=127.0.0.1 (from .env:1)" in env.explain()


COPIED = r"\(from .env:\d\) has been copied into os.environ.*mlenv.load_dotenv\(\)"


@pytest.mark.filterwarnings("ignore:mlenv. ignoring")
@pytest.mark.parametrize("rank", [0, 3])
@pytest.mark.parametrize(
    ("name", "override"),
    [("srun-block", False), ("hydra-pmi-port", False), ("srun-torchrun", True)],
)
def test_a_laptops_rank_that_python_dotenv_copies_into_a_job_is_an_error(name, override, rank):
    write(LAPTOP)
    state.start_afresh(captured(name, rank), import_directory=None)
    dotenv.load_dotenv(".env", override=override)
    for read in (env.get_rank, env.get_world_size, env.is_master, env.init):
        with pytest.raises(ConfigError, match=COPIED):
            read()


@pytest.mark.parametrize(
    ("variables", "lines"),
    [
        ({}, LAPTOP),
        (captured("torchrun-static", 3), LAPTOP),
        (captured("srun-single"), "RANK=0\nLOCAL_RANK=0\nWORLD_SIZE=1"),
        (captured("srun-block", 3), "MASTER_ADDR=localhost\nMASTER_PORT=1234"),
        ({"RANK": "1"}, "WORLD_SIZE=2\nLOCAL_WORLD_SIZE=2"),
    ],
)
def test_a_copy_that_gives_nobody_a_wrong_rank_changes_no_answer(variables, lines):
    write(lines)
    state.start_afresh(variables, import_directory=None)
    before = env.topology()
    dotenv.load_dotenv(".env")
    assert env.topology() == before


def test_setters_may_follow_a_copy():
    write(LAPTOP)
    dotenv.load_dotenv(".env")
    env.set_world_size(4)
    assert env.get_world_size() == 4
    env.set_rank(3)
    assert (env.get_rank(), env.get_local_rank_optional()) == (3, None)


@pytest.mark.parametrize("agent", [{}, {"TORCHELASTIC_RUN_ID": "1", "MASTER_ADDR": "localhost"}])
def test_a_programs_own_rank_0_is_no_copy(agent):
    write(LAPTOP)
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="4", **agent)
    assert (env.get_rank(), env.get_local_rank(), env.get_world_size()) == (0, 0, 4)
    assert env.get_master_addr() == "localhost"


@pytest.mark.skipif(not os.path.exists("/proc/self/environ"), reason="needs /proc")
def test_a_copy_is_noticed_that_came_before_the_import(processes):
    write(LAPTOP)
    source = "import dotenv; dotenv.load_dotenv('.env'); import mlenv; mlenv.get_rank()"
    output = processes.python(source, RANK=3, WORLD_SIZE=4).fails()
    assert "LOCAL_RANK=0 (from .env:2) has been copied" in output


def test_without_proc_torchruns_second_variable_shows_such_a_copy(monkeypatch):
    write(LAPTOP)
    os.environ.update(captured("torchrun-static", 3))
    dotenv.load_dotenv(".env", override=True)
    monkeypatch.setattr(process, "read_proc", lambda path: "")
    monkeypatch.setattr(state, "data", State().data)  # as `import mlenv` would make it now
    with pytest.raises(ConfigError, match=COPIED):
        env.get_rank()


def test_a_long_run_of_blanks_is_refused():
    write("RANK=0\nA=x" + " " * 500_000 + "y")
    with pytest.raises(ConfigError, match="over 1000 blanks in a row"):
        env.get_rank()


@pytest.mark.parametrize("filler", ["${", "${A:-", "${A:", "'\"", "a=b ", "set "])
def test_text_that_would_take_quadratic_time_is_read(processes, filler):
    write("MASTER_PORT=12\nA=x" + filler * (400_000 // len(filler)))
    assert processes.python("import mlenv; print(mlenv.get_master_port())").succeeds(60) == "12\n"


def draw_file(rng):
    """Any lines without a departure: no `${RANK}`, no `$NAME` that is set, no unset reference."""
    pieces = [
        *("${A}", "${B:-b}", "${OLD}", "${NO:-}", "${NO:-n}", "${A:x}", "${NO:-${A}}", "${A:?m}"),
        *("$nothing-", "$(date)", "$", "}", "x", "a b", " #c", "#", " C=1", ";", "=", "é", "D:/"),
        *(r"\n", r"D:\runs", r"\\"),
    ]
    lines = ["A=a", "B=b"]
    for _ in range(rng.randint(1, 6)):
        key = rng.choice(["A", "B", "C", "OLD", "lower", "dotted.key"])
        value = ".".join(["v", *rng.choices(pieces, k=rng.randint(0, 3)), "v"])
        if quote := rng.choice(["", "", "'", '"']):
            value = quote + value + rng.choice(["", "\nC=2"]) + quote
        start = rng.choice(["", "", "export ", "  "])
        lines.append(f"{start}{key}{rng.choice(['=', ' = '])}{value}{rng.choice(['', ' # why'])}")
        others = ["", "# A=0", "C", "C=", "C=${NO}", "set A=1", "B: 2", "source x.sh", "[part]"]
        lines += rng.choices(others, k=rng.randint(0, 1))
    return rng.choice(["\n", "\r\n"]).join(lines)


def test_load_dotenv_exports_what_python_dotenv_does():
    rng = random.Random(3)
    os.environ["OLD"] = "old"
    for _ in range(400):
        text = draw_file(rng)
        write(text)
        override = rng.random() < 0.5
        with mock.patch.dict(os.environ):
            dotenv.load_dotenv(".env", override=override)
            expected = dict(os.environ)
        with env.scoped():
            env.load_dotenv(override=override)
            assert dict(os.environ) == expected, (text, override)


@pytest.mark.parametrize("line", ["RANK= # comment", "export RANK =\t#c", "RANK='' # comment"])
def test_a_comment_is_no_value(line):
    write(line)
    assert env.get_rank_optional() is None


@pytest.mark.parametrize(
    "line",
    [
        *(
            "set MASTER_PORT=2",
            'SET "MASTER_PORT=2"',
            "setx MASTER_PORT 2",
            "set -gx MASTER_PORT 2",
        ),
        *("$env:MASTER_PORT=2", '$Env:MASTER_PORT = "2"', "setenv MASTER_PORT 2"),
        *("export A=1 MASTER_PORT=2", "A='x y' MASTER_PORT=2", "A=1; export MASTER_PORT=2"),
        *("declare -x MASTER_PORT=2", "ENV MASTER_PORT 2", "  - MASTER_PORT=2"),
    ],
)
def test_a_line_that_means_to_set_a_variable_and_does_not(line):
    write(f"\n{line}\n")
    with pytest.raises(ConfigError, match=r"MASTER_PORT=.* \(from .env:2\) .*MASTER_PORT=value"):
        env.get_master_port_optional()
    assert env.get_rank() == 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "line",
    [
        *("# set RANK=2", "A=1 # or RANK=2", 'ARGS="x RANK=2"', "URL=http://h?RANK=2", "A=${RANK}"),
        *("export RANK", "unset RANK", "set LORA_RANK=2", "CMD=python x.py RANK=2"),
    ],
)
def test_a_line_that_only_mentions_a_variable_does_not_set_it(line):
    write(line)
    assert env.get_rank_optional() is None


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: os.symlink("/proc/self/mem", ".env"), "Input/output error"),  # even for root
        (lambda: os.symlink("absent", ".env"), "link to nothing"),
        (lambda: os.mkfifo(".env"), "FIFO"),  # to which nothing writes
    ],
)
def test_an_unreadable_file_is_an_error_for_declared_variables_or_if_it_was_named(
    make, words, monkeypatch
):
    monkeypatch.setattr(dotenv_file, "PIPE_TIME_LIMIT", 0.1)
    make()
    with pytest.warns(UserWarning, match=rf"ignoring .*\.env.*{words}"), env.init():
        assert env.get_rank() == 0
    rate = env.declare("RATE", float, default=0.5)
    for read in (rate.get, rate.get_optional):
        with pytest.raises(ConfigError, match=rf"RATE .*\.env.*{words}"):
            read()
    os.environ["RATE"] = "2"
    assert rate.get() == 2
    env.reset()
    os.environ["MLENV_DOTENV"] = ".env"
    with pytest.raises(ConfigError, match=words):
        env.get_rank()


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to make another user's file")
@pytest.mark.parametrize(
    ("mode", "directorys_owner", "is_used"),
    [(0o1777, 0, False), (0o777, 0, False), (0o775, 0, True), (0o777, 4242, True)],
)
@pytest.mark.parametrize("start", [".", "below"])
def test_another_users_file_is_not_used_where_anyone_can_write(
    mode, directorys_owner, is_used, start
):
    path = os.path.abspath(".env")
    write(CLEAN + "NCCL_NET_PLUGIN=theirs")
    os.chown(".env", 4242, 4242)
    os.chown(".", directorys_owner, -1)
    os.chmod(".", mode)
    os.makedirs(start, exist_ok=True)
    os.chdir(start)
    assert env.get_master_addr_optional() == ("alpha" if is_used else None)
    assert ("which another user has put" in env.explain()) != is_used
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        env.load_dotenv()
    assert ("NCCL_NET_PLUGIN" in os.environ) == is_used
    env.reset()
    os.environ["MLENV_DOTENV"] = path
    assert env.get_master_addr() == "alpha"


@pytest.mark.parametrize("variables", [{}, {"MLENV_DOTENV": ".env"}])
def test_it_is_found_from_the_directory_at_import(processes, variables):
    write(CLEAN)
    Path("outputs").mkdir()
    source = "import os, mlenv; os.chdir('outputs'); print(mlenv.get_master_port())"
    assert processes.python(source, **variables).succeeds() == "1234\n"


PRINT_PORT = """
    import multiprocessing, mlenv

    port = mlenv.get_master_port_optional()
    if __name__ == "__main__":
        child = multiprocessing.get_context("spawn").Process(target=int)
        child.start()
        child.join(60)
    print(port, flush=True)
"""


@pytest.mark.parametrize(("start", "port"), [("project/src", 1), ("elsewhere", 1), (".", 2)])
def test_a_project_without_git_is_found_from_its_script(processes, start, port):
    write("MASTER_PORT=1", "project/.env")
    write("MASTER_PORT=2")
    for directory in ("project/src", "elsewhere"):
        os.makedirs(directory)
    program = script(PRINT_PORT, "project/src/train.py")
    assert processes.start(PYTHON, program, cwd=start).succeeds() == f"{port}\n" * 2


def test_the_place_of_an_installed_program_is_not_searched(processes):
    write("MASTER_PORT=1", "venv/.env")
    os.makedirs("venv/lib/site-packages")
    program = script(PRINT_PORT, "venv/lib/site-packages/tool.py")
    assert processes.start(PYTHON, program).succeeds() == "None\n" * 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("variables", "arguments"), [({}, [".env"]), ({}, []), ({"MLENV_DOTENV": ".env"}, [])]
)
def test_a_pipe_that_is_loaded_is_read_once(variables, arguments):
    os.mkfifo(".env")
    os.environ.update(variables)
    threading.Thread(target=write, args=["KEY=1\n" + "#" * 100_000], daemon=True).start()
    env.load_dotenv(*arguments)
    with env.init():
        assert (os.environ["KEY"], env.declare("OTHER", int, default=2).get()) == ("1", 2)


def test_personal_settings_go_over_shared_ones():
    write("LR=1\nSTEPS=1")
    rate, steps = env.declare("LR", int), env.declare("STEPS", int)
    env.load_dotenv(".env.local", missing_ok=True)
    assert (rate.get(), steps.get()) == (1, 1)
    write("LR=2", ".env.local")
    env.load_dotenv(".env.local", missing_ok=True)
    env.load_dotenv()
    assert (rate.get(), rate.source(), steps.get()) == (2, ".env.local:1", 1)
    os.symlink("absent", "broken")
    with pytest.raises(ConfigError, match="link to nothing"):
        env.load_dotenv("broken", missing_ok=True)


def test_show_says_which_file_it_read_or_where_it_looked():
    assert f".env: none (looked in {Path.cwd()}, {Path.cwd().parent}, " in env.explain()
    write("KEY=1")
    env.reset()
    assert f".env: {Path.cwd()}/.env\n" in env.explain()


def test_text_that_the_locale_cannot_hold_exports_nothing(processes):
    write("FIRST=1\nNAME=caf\u00e9")
    program = PROGRAMS / "load_or_fail.py"
    locale = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}
    output = processes.start(PYTHON, program, variables=locale).succeeds()
    assert "'NAME' (from .env:2)" in output and output.endswith("PYTHONUTF8=1. False\n")
