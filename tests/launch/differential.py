"""Runs seeded scripts under torchrun and under `mlenv run`, and compares all that they leave.

`./dev differences [FIRST [END]]` runs many seeds. What may differ is in docs/migrating.md.
"""

import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone")
MLENV_RUN = (sys.executable, "-m", "mlenv", "run")
LAUNCHERS_LINES = re.compile(r"(?s)([EW]\d{4} [\d:.]+ \d+ \S*torch/distributed/|mlenv run: ).*")
DEADLINE = 180

FILES = {
    "helper.py": "import os\nos.environ['PYTORCH_CUDA_ALLOC_CONF'] = 'max_split_size_mb:64'",
    "statistics.py": "WHOSE = 'mine'",
    "libs/cloudpickle.py": "WHOSE = 'pinned'",
    "libs/dotenv.py": "WHOSE = 'pinned'",
    "site/sitecustomize.py": "import builtins\nbuiltins.CUSTOMIZED = True",
    "todo-0": "first\nsecond\n",
    "todo-1": "third\nfourth\n",
}
HEAD = """
import atexit, faulthandler, os, sys
RANK = os.environ["RANK"]
class Batch:
    pass
def make(_):
    return Batch()
"""
# Each can stand above `import torch`, or below.
STEPS = (
    "import helper",
    "print(sys.argv[1:], __name__, __spec__ and __spec__.name, sys.flags, sys.orig_argv[1:])",
    "print(sys.path, os.environ.get('PYTHONPATH'), os.getcwd())",
    "print(sorted(name for name in sys.modules if '.' not in name)) if not IMPORTED else None",
    "print(sys.excepthook is sys.__excepthook__, sys.gettrace(), sys.getprofile())",
    "print(sys.stdout.write_through, sys.stdout.encoding, sys.stdout.isatty())",
    "import builtins; print(hasattr(builtins, 'CUSTOMIZED'), 'sitecustomize' in sys.modules)",
    "import statistics; print(statistics.WHOSE)",
    "sys.path.insert(0, 'libs'); import cloudpickle, dotenv; print(cloudpickle, dotenv)",
    "print(sys.stdin.readline().strip()) if os.environ['WORLD_SIZE'] == '1' else None",
    "print('half a line', end='')",
    "os.write(2, b'\\xff raw\\n')",
    "import ctypes; ctypes.CDLL(None).printf(b'from C\\n')",
    "import warnings; warnings.warn('careful')",
    "import threading; print(threading.active_count())",
    "import gc; print(gc.isenabled(), gc.get_freeze_count())",
    "import atexit; atexit.register(print, 'exit handler')",
    "import threading; threading.Timer(0.3, open, [f'late-{RANK}', 'w']).start()",
    "import traceback; traceback.print_stack()",
    "import tempfile; os.environ['TMPDIR'] = os.getcwd(); print(tempfile.gettempdir())",
    "left_open = open(f'open-{RANK}', 'a'); left_open.write('kept')",
    "os.environ['OMP_NUM_THREADS'] = '2'",
    "os.environ['TORCH_DISTRIBUTED_DEBUG'] = 'INFO'",
    "os.environ['TORCH_COMPILE_JOB_ID'] = 'mine'",
    "os.environ['MKLDNN_DEFAULT_FPMATH_MODE'] = 'strict'",
    "import logging.config; logging.config.dictConfig({'version': 1})",
    "import subprocess; subprocess.run([sys.executable, '-c', 'import sys; print(sys.path)'])",
    "import subprocess; subprocess.Popen('sleep 1; echo late', shell=True, start_new_session=True)",
    "print(os.umask(0o22), os.getsid(0) == os.getpid(), os.nice(0))",
    """
    import signal
    print(signal.pthread_sigmask(signal.SIG_BLOCK, []))
    print([signal.getsignal(number) for number in sorted(signal.valid_signals())])
    """,
    """
    first, _, rest = open(f"todo-{RANK}").read().partition("\\n")
    with open(f"todo-{RANK}", "w") as file:
        file.write(rest)
    print("took", first)
    """,
    """
    import warnings
    warnings.filterwarnings("ignore", "This process")  # an earlier step's thread may be ending
    if os.fork() == 0:
        os._exit(3)
    print(os.wait()[1])
    """,
    """
    import multiprocessing
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(type(pool.map(make, [0])[0]) is Batch)
    """,
    # These are the variables of the table in docs/migrating.md, and those that no two runs share.
    """
    own = ("MLENV_", "NODE_RANK", "MASTER_", "TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_RUN_ID")
    own += ("TORCHELASTIC_SIGNALS_TO_HANDLE", "TORCHELASTIC_USE_AGENT_STORE")
    print(sorted(item for item in os.environ.items() if not item[0].startswith(own)))
    """,
)
WITH_TORCH = (
    "print(torch.get_num_threads(), torch.distributed.get_debug_level())",
    "import logging; print(logging.getLogger('torch._dynamo').disabled)",
    "print('torch._dynamo' in sys.modules, 'triton' in sys.modules)",
    "torch.manual_seed(0); torch.save(torch.rand(2).tolist(), f'numbers-{RANK}')",
    """
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")
    total = torch.ones(1)
    torch.distributed.all_reduce(total)
    print(total)
    """,
)
TAIL = "torch.distributed.is_initialized() and torch.distributed.destroy_process_group()"
FAILURES = (
    "sys.exit(3)",
    "sys.exit('a message')",
    "raise KeyError('label')",
    "sys.excepthook = lambda *_: print('own hook'); 1 / 0",
    "raise KeyboardInterrupt",
    "os._exit(4)",
    "os.kill(os.getpid(), 9)",
)
ARGUMENTS = ((), ("--lr", "0.1"), ("--", "--r=16"), ("a", "--", "-n", "b c"), ("${local_rank}",))


def build(seed):
    """Return a script, the words after the launcher, and its variables."""
    draw = random.Random(seed)
    ranks = draw.choice((1, 1, 2))
    above = draw.sample(STEPS, 6)
    below = draw.sample(STEPS, 5) + draw.sample(WITH_TORCH, 2)
    draw.shuffle(below)
    steps = ["IMPORTED = False", *above, "import torch; IMPORTED = True", *below, TAIL]
    if ranks == 1 and draw.random() < 0.5:  # with two, the other's end would be a race
        steps.insert(draw.randrange(len(steps)), draw.choice(FAILURES))
    body = "\n".join(textwrap.dedent(step).strip() for step in steps)
    source = f"{HEAD}if __name__ == '__main__':\n{textwrap.indent(body, '    ')}\n"
    target = draw.choice((("train.py",), ("-m", "train")))
    words = [f"--nproc-per-node={ranks}", *target, *draw.choice(ARGUMENTS)]
    variables = {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    variables |= draw.choice(({}, {"PYTHONPATH": ""}, {"PYTHONPATH": "site"}))
    return source, words, variables


def result(launcher, seed, place):
    """Return whether the seed's job has failed, its output, and its files."""
    source, words, variables = build(seed)
    for name, text in (FILES | {"train.py": source}).items():
        Path(place, name).parent.mkdir(parents=True, exist_ok=True)
        Path(place, name).write_text(text)
    done = subprocess.run(
        [*launcher, *words],
        cwd=place,
        env=os.environ | variables,
        input=b"one\ntwo\n",
        capture_output=True,  # which lasts as long as any child can write
        timeout=DEADLINE,
    )
    files = {path.name: path.read_bytes() for path in Path(place).iterdir() if path.is_file()}
    shutil.rmtree(place)
    streams = [_comparable(stream) for stream in (done.stdout, done.stderr)]
    if "--nproc-per-node=1" not in words:  # torchrun mixes lines, and we end an unfinished one
        streams = [sorted(text.replace("\n", "")) for text in streams]
    return done.returncode != 0, *streams, files


def _comparable(stream):
    text = LAUNCHERS_LINES.sub("", stream.decode(errors="backslashreplace"))
    text = re.sub(r"(?m)^.*\[c10d\] The hostname of the client socket cannot.*\n", "", text)
    return text.rstrip("\n")


def main(first=0, end=100):
    os.environ.update(RES_OPTIONS="attempts:0", CUDA_VISIBLE_DEVICES="")
    differing = []
    with tempfile.TemporaryDirectory() as directory:
        place = Path(directory, "job")
        for seed in range(first, end):
            theirs = result(TORCHRUN, seed, place)
            ours = result(MLENV_RUN, seed, place)
            print(f"seed {seed}: {'the same' if ours == theirs else 'DIFFERS'}", flush=True)
            if ours != theirs:
                differing.append(seed)
                print(*build(seed), f"torchrun: {theirs[:3]}", f"mlenv run: {ours[:3]}", sep="\n")
    return f"these seeds differ: {differing}" if differing else 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
