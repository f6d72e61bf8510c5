import enum
import gc
import json
import os
import random
import traceback
import tracemalloc
import warnings
from pathlib import Path
from typing import Literal
from unittest import mock

import dotenv
import pytest

from mlenv import AlreadySetError, ConfigError, NotSetError, env


class Precision(enum.Enum):
    HALF = "fp16"
    FULL = 32


def declare_in(module, *arguments, **options):
    code = compile("result = declare(*arguments, **options)", f"{module}.py", "exec")
    names = {"__name__": module, "declare": env.declare, "arguments": arguments, "options": options}
    exec(code, names)
    return names["result"]


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        *((bool, text, True) for text in ("1", "TRUE", "Yes", " on ")),
        *((bool, text, False) for text in ("0", "false", "NO", "oFF")),
        (int, "10_000", 10_000),
        (int, "-1", -1),
        (float, "1e-3", 0.001),
        (float, "inf", float("inf")),
        (str, "  two words ", "two words"),
        (Path, "~/data", Path.home() / "data"),
        *((Precision, text, Precision.HALF) for text in ("HALF", "half", "fp16", "FP16")),
        (Precision, "32", Precision.FULL),
        (list[int], "1, 2 ,3", [1, 2, 3]),
        (list[Precision], "full,fp16", [Precision.FULL, Precision.HALF]),
        (list[str], '["a","b, c"]', ["a", "b, c"]),
        (list[str], "[::1],[::2]", ["[::1]", "[::2]"]),
        (list[str], "[]", []),
        (list[float], "[1, 1e-3]", [1.0, 0.001]),
        (list[bool], "[true, 0]", [True, False]),
        *((Literal["adam", "sgd"], text, "adam") for text in ("adam", "Adam")),
        (Literal[16, 32, "bf16"], "16", 16),
        (list[Literal["a", "b"]], "b,a", ["b", "a"]),
        *((tuple[float, float], t, (0.9, 1.0)) for t in ("0.9, 1", "(0.9, 1)", "[0.9, 1]")),
        (tuple[str, int], "a,1", ("a", 1)),
        (tuple[int, ...], "1,2,3", (1, 2, 3)),
        (json.loads, '{"a": null}', {"a": None}),
    ],
)
def test_text_is_read_as_people_type_it(kind, text, value):
    os.environ["X"] = text
    found = env.declare("X", kind).get()
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        *((bool, text) for text in ("2", "ture", "y")),
        *((int, text) for text in ("1.5", "1,000", "ten", "9" * 5000)),
        *((float, text) for text in ("0,5", "nan", "1e999")),
        (Path, "~nobody-of-that-name/x"),
        (Precision, "double"),
        (Literal["adam", "sgd"], "adamw"),
        *((tuple[int, int], text) for text in ("1", "1,2,3", "1,a", "[]")),
        (tuple[str, str], "('a', 'b')"),
        *((list[int], text) for text in ("1,,2", "1 2", "[1.5]", "[[1]]", "[null]")),
        *((list[str], text) for text in ("['a', 'b']", "[a, b]", '["a",]')),
        (Path, r'"runs\new"'),
        *((kind, r'"D:\runs\new"') for kind in (Path, str)),
        (lambda text: {}[text], "key"),
    ],
)
def test_anything_else_is_an_error_and_never_the_default(kind, text):
    Path(".env").write_text(f"\nX={text}")
    variable = env.declare("X", kind, default=None)
    for read in (variable.get, variable.get_optional):
        with pytest.raises(ConfigError, match=r"X=.* \(from .env:2\)"):
            read()
    assert "error: X=" in env.explain() and env.get_rank() == 0


def test_the_environment_then_the_file_then_the_default():
    rate = env.declare("RATE", float, default=0.5)
    assert (rate.name, rate.get(), rate.get_optional()) == ("RATE", 0.5, None)
    assert rate.source() == "default"
    Path(".env").write_text("RATE=2")
    env.reset()
    before = dict(os.environ)
    assert (rate.get(), rate.source(), dict(os.environ)) == (2, ".env:1", before)
    for text, value, source in (("3", 3, "RATE"), (" ", 2, ".env:1")):
        os.environ["RATE"] = text
        assert (rate.get(), rate.source()) == (value, source)


def test_it_may_be_declared_after_the_file_was_read_and_beside_a_broken_launcher():
    Path(".env").write_text("LATE=1\nBROKEN: 2\nset MISSED=3")
    assert env.get_rank() == 0
    os.environ["MLENV_LAUNCHER"] = "nonsense"
    assert env.declare("LATE", int).get() == 1
    with pytest.raises(ConfigError, match="does not parse"):
        env.declare("BROKEN", int, default=0).get()
    with pytest.raises(ConfigError, match=r"MISSED=.* \(from .env:3\) .*only a shell"):
        env.declare("MISSED", int, default=0).get()


def test_without_a_default_the_error_has_the_doc():
    data = env.declare("DATA", Path, doc="where the shards are")
    with pytest.raises(NotSetError, match=r"DATA is not set.*where the shards are"):
        data.get()
    assert (data.get_optional(), data.source()) == (None, "unset")
    assert env.declare("DATA", Path, default=None).get() is None
    assert env.declare("DATA", Path, default="here").get() == Path("here")


def test_without_a_default_the_error_says_where_it_looked():
    data = env.declare("DATA", Path)
    with pytest.raises(NotSetError, match=rf"\.env: none \(looked in {Path.cwd()}, "):
        data.get()
    Path(".env").write_text("OTHER=1")
    env.reset()
    with pytest.raises(NotSetError, match=rf"\.env: {Path.cwd()}/\.env"):
        data.get()


@pytest.mark.parametrize(
    ("kind", "default", "value"),
    [
        (float, 1, 1.0),
        (bool, 0, False),
        (list[Path], ("a", Path("b")), [Path("a"), Path("b")]),
        (tuple[float, Path], [1, "a"], (1.0, Path("a"))),
        (Literal[16, "bf16"], 16, 16),
        (json.loads, "text", "text"),
    ],
)
def test_a_default_takes_the_declared_type(kind, default, value):
    found = env.declare("X", kind, default=default).get()
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    "use",
    [
        *(bool, str, os.fspath, "{}/ckpt".format, "%s".__mod__),
        *(lambda x: x == False, lambda x: x != "a", lambda x: x in ("a", "b")),  # noqa: E712
    ],
)
def test_a_variable_does_not_pass_for_its_value(use):
    with pytest.raises(TypeError, match=r"<Variable AMP.*Call \.get\(\)"):
        use(env.declare("AMP", bool, default=False))


def test_variables_can_be_kept_in_containers():
    first, second = env.declare("A", int), env.declare("B", int)
    assert {first: 1, second: 2}[second] == 2 and [first, second].index(second) == 1


def test_many_variables_beside_many_keys(processes):
    """At a cost that grows with the square, this would outlast the deadline many times."""
    Path(".env").write_text("".join(f"KEY_{n}={n}\nOTHER_{n}=${{KEY_{n}}}\n" for n in range(5000)))
    source = """
        from mlenv import env
        print(sum(env.declare(f"KEY_{n}", int, default=0).get() for n in range(10_000)))
        print("Did you mean" in env.explain())
    """
    assert processes.python(source).succeeds(60) == f"{sum(range(5000))}\nFalse\n"


def test_assignment_follows_the_fields_rules():
    os.environ["AMP"] = "no"
    amp, before = env.declare("AMP", bool), dict(os.environ)
    amp.set(True)
    assert (os.environ["AMP"], amp.get()) == ("1", True) and "test_variables.py:" in amp.source()
    with pytest.raises(AlreadySetError, match=r"test_variables\.py:\d+"):
        amp.set(False)
    amp.set(False, override=True)
    with amp.scoped(True):
        assert amp.get()
    assert not amp.get()
    env.reset()
    assert dict(os.environ) == before and "AMP" in env.explain()
    amp.set(True)
    os.environ["AMP"] = "off"
    assert not amp.get()
    amp.set(True)


def test_it_can_be_assigned_while_the_group_lives():
    Path(".env").write_text("NCCL_DEBUG=WARN")
    debug, before = env.declare("NCCL_DEBUG", str), dict(os.environ)
    with env.init():
        debug.set("INFO")
        with debug.scoped("TRACE"):
            assert debug.get() == "TRACE" and env.is_initialized()
    assert debug.get() == "INFO"
    env.reset()
    assert dict(os.environ) == before


def test_what_is_set_reads_back_as_itself_or_is_refused():
    rng = random.Random(11)

    def word():
        return "".join(rng.choices("a,~ #\n\0é", k=rng.randint(0, 3)))

    makers = {
        str: word,
        int: lambda: rng.choice([rng.randint(-(10**30), 10**30), True, 1.5, "1", None]),
        float: lambda: rng.choice([rng.random() * 10 ** rng.randint(-300, 300), float("nan")]),
        Path: lambda: Path(word()),
        list[str]: lambda: [word() for _ in range(rng.randint(0, 2))],
        list[Precision]: lambda: rng.choices(list(Precision), k=rng.randint(0, 2)),
    }
    for kind, make in makers.items():
        variable, refusals = env.declare("X", kind), 0
        for value in (make() for _ in range(150)):
            before = dict(os.environ)
            try:
                variable.set(value, override=True)
            except ConfigError:
                refusals += 1
                assert dict(os.environ) == before
            else:
                assert (variable.get(), type(variable.get())) == (value, type(value))
        assert 0 < refusals < 150


def test_a_caller_cannot_change_the_next_ones_list():
    sizes = env.declare("SIZES", list[int], default=[1])
    sizes.get().append(2)
    assert sizes.get() == [1]


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        *((name, str, {}) for name in ("RANK", "MLENV_MINE", "", "A=B", "a b", 3)),
        *(("X", kind, {}) for kind in (list, dict, list[list[int]], set[int], int | None, "int")),
        *(("X", kind, {}) for kind in (tuple, tuple[()], tuple[int, list[int]], list[int, int])),
        *(("X", Literal["a", 1], {"default": default}) for default in ("b", 2, True)),
        *(("X", tuple[int, int], {"default": default}) for default in ((1,), (1, 1.5), "1,2,3")),
        *(("X", int, {"default": default}) for default in ("many", 1.5, True, [1])),
        *(("X", kind, {"default": 2}) for kind in (str, bool, Path, Precision, list[int])),
        ("X", list[int], {"default": [1, 1.5]}),
        ("X", str, {"secret": True, "same_on_all_ranks": True}),
    ],
)
def test_a_bad_declaration_changes_nothing(name, kind, options):
    before = env.explain()
    with pytest.raises(ConfigError, match=r"test_variables\.py:\d+"):
        env.declare(name, kind, **options)
    assert env.explain() == before


def test_declaring_again():
    declare_in("first", "X", str, default="a")
    assert declare_in("first", "X", int, default=1).get() == 1
    for kind, default in ((float, 1), (int, 2), (int, ...)):
        with pytest.raises(ConfigError, match=r"second\.py:1 .*first\.py:1"):
            declare_in("second", "X", kind, default=default)
    assert declare_in("second", "X", int, default=1).get() == 1


@pytest.mark.parametrize("kind", [int, list[int]])
def test_declaring_again_keeps_no_memory(kind):
    def memory_after(count):
        for _ in range(count):
            env.declare("X", kind, default=None).get_optional()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        assert -memory_after(5) + memory_after(100) < 50_000  # a getter takes 3,000 bytes
    finally:
        tracemalloc.stop()


RUN_ON = [
    "export {key}=0.1 HUB_TOKEN={secret}",
    "{key}=0.1;hub_token={secret}",
    "{key}=0.1HUB_TOKEN={secret}",
    "{key}= HUB_TOKEN={secret}",
    "{key}=1,HUB_TOKEN=x,{secret}",
    '{key}="0.1" HUB_TOKEN="{secret}"',
    '{key}="0.1\nHUB_TOKEN={secret}\nNAME=x"',
    "{key}='0.1\n# was {secret}\nNAME='",
    "{key}=env:// HUB_TOKEN={secret}",
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("lines", RUN_ON)
@pytest.mark.parametrize("loader", [bool, env.load_dotenv, lambda: dotenv.load_dotenv(".env")])
def test_no_message_shows_another_keys_value(lines, loader):
    secret, shown = "hunter" + "2", []
    declared = [(kind, "LR") for kind in (float, str, Path, list[int], list[str], Precision)]
    standard = [(None, key) for key in ("MASTER_PORT", "INIT_METHOD", "MLENV_LAUNCHER", "RANK")]
    for kind, key in (*declared, (lambda text: float(text), "LR"), *standard):
        Path(".env").write_text(lines.format(key=key, secret=secret))
        with mock.patch.dict(os.environ, RANK="0", WORLD_SIZE="1"):  # which shadow the file's
            env.reset()
            for action in (loader, env.declare(key, kind).get if kind else env.topology):
                try:
                    action()
                except ConfigError as error:
                    shown += [*traceback.format_exception(error), repr(error.__context__)]
            shown.append(env.explain())
    assert "***" in "".join(shown) and secret not in "".join(shown)


def test_a_value_with_an_equals_sign_is_read_whole():
    Path(".env").write_text("ARGS=--lr=3\nKEY=YQ==")
    os.environ["DATA"] = "/data/year=2020"
    found = [env.declare(name, str).get() for name in ("ARGS", "KEY", "DATA")]
    assert found == ["--lr=3", "YQ==", "/data/year=2020"]
    assert all(text in env.explain() for text in ("--lr=***", "YQ==", "year=2020"))


@pytest.mark.parametrize("kind", [int, list[int], Precision, lambda text: float(text), str])
def test_a_secret_shows_nowhere(kind):
    secret = "hunter" + "2"
    Path(".env").write_text(f'BROKEN="{secret}')
    os.environ["TOKEN"] = secret
    unaware = declare_in("unaware", "TOKEN", kind, default=None)
    token = env.declare("TOKEN", kind, default=None, secret=True)
    broken = env.declare("BROKEN", str, default=secret, secret=True)
    shown = [repr(token), token.source(), env.explain()]
    for action in (
        *(token.get, unaware.get, broken.get),
        *(lambda: token.set(secret), lambda: token.set(secret), lambda: token.set(f" {secret}")),
        lambda: declare_in("other", "BROKEN", str, default=f"{secret}!"),
    ):
        try:
            action()
        except (ConfigError, AlreadySetError) as error:
            shown += [*traceback.format_exception(error), repr(error), repr(error.__context__)]
    assert "TOKEN=***" in "".join(shown) and secret not in "".join(shown)


def warnings_of_init():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            env.init()
            env.shutdown()
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        *(
            (key, "MASTER_PORT")
            for key in ("MASTER_PROT", "master_port", "MASTERPORT", "MASTR_PORT")
        ),
        ("MASTER_ADDRESS", "MASTER_ADDR"),
        ("RNAK", "RANK"),
        ("BATCH_SIZES", "BATCH_SIZE"),
        ("MLENV_LAUNCER", "MLENV_LAUNCHER"),
        ("mlenv_roll_call", "MLENV_ROLL_CALL"),
    ],
)
def test_a_misspelling_is_named_once(key, meant):
    env.declare("BATCH_SIZE", int, default=1)
    Path(".env").write_text(f"{key}=1")
    (message,) = warnings_of_init()
    assert f"{key} (from .env:1)" in message and f"Did you mean {meant}?" in message
    assert message.removeprefix("mlenv: ") in env.explain()


def test_an_unknown_setting_in_the_environment_is_named():
    os.environ["MLENV_TIMEOUT"] = "5"
    (message,) = warnings_of_init()
    assert "MLENV_TIMEOUT (from the environment)" in message and "RENDEZVOUS_TIMEOUT" in message


def test_other_tools_keys_and_variables_that_are_set_draw_no_warning():
    env.declare("ADAM_BETA1", float, default=0.9)
    keys = "LORA_RANK BANK RACK MASTER_HOST DB_MASTER_PORT MASTER_PORT_2 MASTER_KEY ADAM_BETA2 X"
    keys += " INIT_METHOD_STD"
    Path(".env").write_text("".join(f"{key}=1\n" for key in [*keys.split(), "master_addr"]))
    os.environ["MASTER_ADDR"] = "alpha"
    assert warnings_of_init() == []
