"""The declared variables together: `settings()`, the check of `init()`, and secrets."""

import contextlib
import enum
import json
import os
import pickle
from pathlib import Path
from typing import Literal

import pytest
import torch.distributed as dist
from support import script

from mlenv import ConfigError, NotSetError, env
from mlenv.core.printing import say
from mlenv.core.secrets import mask

SECRET = "s3cret" + "\\token"


class Mode(enum.Enum):
    FAST = 1


def test_settings_are_plain_data():
    Path(".env").write_text('ARGS=--lr=3\nLIMIT=inf\nEXTRA={"a": [1]}\nGRID=2x4\nTOKEN=abc')
    env.declare("ARGS", str)
    env.declare("LIMIT", float)
    env.declare("EXTRA", json.loads)
    env.declare("GRID", lambda text: object())
    env.declare("TOKEN", str, secret=True)
    env.declare("KEY", str, default=None, secret=True)
    env.declare("AMP", bool, default=False)
    env.declare("MODES", list[Mode], default=[Mode.FAST])
    env.declare("PAIR", tuple[Path, float], default="a,0.5")
    env.declare("BITS", Literal[16, 32], default=16)
    assert json.loads(json.dumps(env.settings(), allow_nan=False)) == env.settings()
    assert env.settings() == {
        **{"ARGS": "--lr=3", "LIMIT": "inf", "EXTRA": {"a": [1]}, "GRID": "2x4"},
        **{"TOKEN": "***", "KEY": None, "AMP": False, "MODES": ["FAST"]},
        **{"PAIR": ["a", 0.5], "BITS": 16},
    }


def test_one_error_lists_all_that_are_malformed_and_for_settings_all_that_are_missing():
    Path(".env").write_text("MAX_STEPS=1e5\nNCCL_A=1")
    os.environ["AMP"] = "ture"
    env.declare("MAX_STEPS", int, default=1)
    env.declare("AMP", bool, same_on_all_ranks=True)
    data = env.declare("DATA", Path)
    before = dict(os.environ)
    malformed = r"(?s)MAX_STEPS=1e5 \(from .env:1\).*AMP=ture \(from the environment\)"
    with pytest.raises(ConfigError, match=rf"{malformed}.*DATA is not set"):
        env.settings()
    for world in ({}, {"rank": 1, "world_size": 2}):  # which waits for nobody
        with env.scoped(**world), pytest.raises(ConfigError, match=malformed) as caught:
            env.init()
        assert "DATA" not in str(caught.value)
    assert dict(os.environ) == before and not dist.is_initialized()

    os.environ.update(MAX_STEPS="1", AMP="1")
    with env.init(), pytest.raises(NotSetError):
        data.get()


def test_a_function_is_called_once_for_a_text():
    os.environ["X"] = "1"
    calls = []
    variable = env.declare("X", lambda text: calls.append(text) or text)
    with env.init():
        assert (variable.get(), env.settings(), calls) == ("1", {"X": "1"}, ["1"])


@pytest.mark.parametrize("secret", [SECRET, "ab1"])
@pytest.mark.parametrize("place", ["file", "environment"])
@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_secret_is_masked_in_the_values_that_refer_to_it(secret, place, is_loaded):
    lines = (
        "URL=https://bob:${TOKEN}@host\nDEEP=$URL/x\nINIT_METHOD=file:///${TOKEN}\nN=100,${TOKEN}"
    )
    Path(".env").write_text(f"TOKEN={secret}\n{lines}" if place == "file" else lines)
    if place == "environment":
        os.environ["TOKEN"] = secret
    if is_loaded:
        env.load_dotenv()
    url = env.declare("URL", str)
    assert url.get() == f"https://bob:{secret}@host"
    env.declare("DEEP", Path)
    env.declare("TOKEN", str, secret=True)
    shown = [env.explain(), json.dumps(env.settings())]
    with pytest.raises(ConfigError, match=r"N=.* is no list\[int\]") as caught:
        env.declare("N", list[int]).get()
    assert secret[:6] not in str([shown, caught.value])
    assert ("bob:***@host" in shown[0]) == (secret == SECRET)


def test_a_short_secret_garbles_nothing_else():
    os.environ.update(PIN="1", RANK="1", WORLD_SIZE="2")
    before = env.explain()
    env.declare("PIN", int, secret=True).get()
    assert mask("rank 1") == "rank 1" and env.explain().startswith(before)


def test_an_error_about_a_secret_names_its_type():
    os.environ["PIN"] = "abc"
    with pytest.raises(ConfigError, match=r"PIN=\*\*\* \(from the environment\) is no int\."):
        env.declare("PIN", int, secret=True).get()


def test_every_text_that_a_secret_has_had_is_masked_in_what_mlenv_says(capfd):
    keys = env.declare("KEYS", list[str], default=["default-key"], secret=True)
    with contextlib.suppress(KeyError), keys.scoped(["first-key", SECRET]):
        raise KeyError
    say(f"default-key, first-key and {KeyError(SECRET)!r}")
    assert capfd.readouterr().err == "***, *** and KeyError('***')\n"


def test_a_secret_that_an_unclosed_quote_has_run_over_is_not_logged():
    Path(".env").write_text(f"NAME='run\nTOKEN={SECRET}\nNOTE='")
    env.declare("NAME", str)
    env.declare("TOKEN", str, default=None, secret=True)
    assert env.settings() == {"NAME": "run***", "TOKEN": None}


def test_a_variable_that_was_read_can_be_pickled():
    variable = env.declare("PAIR", tuple[Literal["a"], int], default="a,1")
    assert variable.get() == pickle.loads(pickle.dumps(variable)).get() == ("a", 1)


def test_a_secret_is_masked_in_show_and_in_a_failed_jobs_record(processes):
    Path(".env").write_text(f"TOKEN={SECRET}\nURL=https://bob:${{TOKEN}}@host")
    program = script("""
        import mlenv
        mlenv.declare("TOKEN", str, secret=True)
        mlenv.declare("SIZES", list[int], default=[1, 2])
        raise KeyError(mlenv.declare("URL", str).get())
    """)
    shown = processes.start("mlenv", "show", "--json", "--import", program).fails()
    values = {name: row["value"] for name, row in json.loads(shown)["variables"].items()}
    assert values == {"TOKEN": "***", "SIZES": [1, 2], "URL": "https://bob:***@host"}
    flags = ("-n1", "--start-method=spawn", "--log-dir=logs")
    last_line = processes.start("mlenv", "run", *flags, program).fails().splitlines()[-1]
    (events,) = Path("logs").rglob("events.jsonl")
    for text in (shown, last_line, events.read_text()):
        assert "KeyError: 'https://bob:***@host'" in text and "s3cret" not in text
