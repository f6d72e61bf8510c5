import os
import sys
from pathlib import Path

Path(os.environ["TORCHELASTIC_ERROR_FILE"]).write_text("first")
Path(__file__).write_text("print('second'); raise SystemExit(4)")
print("first")
sys.exit(3)
