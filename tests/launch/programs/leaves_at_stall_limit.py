"""Rank 0 does as a rank at the stall limit, for which rank 1 is at fault."""

import json
import os
import time

if os.environ["RANK"] == "0":
    with open(os.environ["TORCHELASTIC_ERROR_FILE"], "w") as file:
        json.dump({"message": {"message": "rank 1 holds up the job.", "extraInfo": {}}}, file)
    os._exit(124)
time.sleep(600)
