"""`mlenv run`, whose ranks have the warm process's torch too, unless SHIPPED_DEFAULT is set."""

import os
import sys

from mlenv.cli import main

flags = [] if "SHIPPED_DEFAULT" in os.environ else ["--start-method=fork"]
sys.exit(main(["run", *flags, *sys.argv[1:]]))
