"""Prints the error of `load_dotenv()`, and whether the key FIRST was exported."""

import os

from mlenv import ConfigError, env

try:
    env.load_dotenv()
except ConfigError as error:
    print(error, "FIRST" in os.environ)
