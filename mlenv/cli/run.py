"""`mlenv run`."""

from mlenv.launch.agent import main

__all__ = ["main"]
