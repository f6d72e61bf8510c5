import logging
import logging.config
from pathlib import Path

import pytest

from mlenv import env

# What Hydra sets up before it calls the program's main function.
HYDRA = {
    "version": 1,
    "handlers": {
        "console": {"class": "logging.StreamHandler", "stream": "ext://sys.stdout"},
        "file": {"class": "logging.FileHandler", "filename": "train.log"},
    },
    "root": {"level": "INFO", "handlers": ["console", "file"]},
    "disable_existing_loggers": False,
}


@pytest.mark.parametrize(("rank", "shown"), [(0, 1), (1, 0)])
@pytest.mark.parametrize("has_basic_config", [False, True])
def test_a_line_shows_once_beside_other_handlers(
    capsys, monkeypatch, rank, shown, has_basic_config
):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    logging.config.dictConfig(HYDRA)
    file = logging.root.handlers[1]
    if has_basic_config:
        logging.root.addHandler(logging.StreamHandler())
    env.set_rank(rank)
    env.configure_logging()
    logging.getLogger("train").info("one step")
    file.close()
    assert "".join(capsys.readouterr()).count("one step") == shown
    assert Path("train.log").read_text() == "one step\n"
