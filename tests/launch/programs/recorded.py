import atexit
import os
import shutil

from torch.distributed.elastic.multiprocessing.errors import record

atexit.register(shutil.copy, os.environ["TORCHELASTIC_ERROR_FILE"], "copy.json")
record(lambda: {}["missing"])()
