import os
import shutil
import sys
from pathlib import Path

(folder,) = Path(os.environ["TMPDIR"]).glob("mlenv-*")
if sys.argv[1] == "cleaned":
    shutil.rmtree(folder)
else:  # whatever is written there from now on meets a full disk
    for name in ("failure-0", "outcome"):
        os.symlink("/dev/full", folder / f"{name}.part")
sys.exit(int(sys.argv[2]))
