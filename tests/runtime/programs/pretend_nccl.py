"""pretend_nccl.py PROGRAM [ARGUMENTS]: runs a program on a stand-in for four GPUs and NCCL.

A tensor "on the GPU" is one on the CPU that says otherwise. The group is gloo's, but like NCCL's
it refuses every other tensor. As with CUDA, each thread has a current GPU, which begins as 0.
"""

import contextlib
import runpy
import sys
import threading
import types

import torch
import torch.distributed as dist

current = torch.device("cuda", 0)  # the rank's


class Thread(threading.local):
    index = 0


this_thread = Thread()


class OnGpu(torch.Tensor):
    @property
    def device(self):
        return current


def is_gpu(device):
    return isinstance(device, torch.device) and device.type == "cuda"


def check_own(device):
    index = this_thread.index if device.index is None else device.index
    assert index == current.index, f"cuda:{index} is another rank's GPU"


def placed(tensor, device):
    if is_gpu(device):
        check_own(device)
    return tensor.as_subclass(OnGpu if is_gpu(device) else torch.Tensor)


def set_device(device):
    global current
    current = device
    this_thread.index = device.index


@contextlib.contextmanager
def selected(index):
    previous, this_thread.index = this_thread.index, index
    try:
        yield
    finally:
        this_thread.index = previous


def with_device(make):
    return lambda *arguments, device=None, **options: placed(make(*arguments, **options), device)


def to(tensor, device, *dtype, copy=False, real=torch.Tensor.to):
    if not isinstance(device, torch.device):
        return real(tensor, device, *dtype, copy=copy)
    copy = copy or device != tensor.device
    return placed(real(tensor.as_subclass(torch.Tensor), "cpu", *dtype, copy=copy), device)


def only_on_gpu(collective):
    def checked(tensors, *arguments, **options):
        given = [*tensors, *arguments] if isinstance(tensors, list) else [tensors]
        if not all(isinstance(each, OnGpu) for each in given):
            raise RuntimeError("No backend type associated with device type cpu")
        return collective(tensors, *arguments, **options)

    return checked


def with_objects(collective):
    """For NCCL, torch puts the pickles on `device`, or else on the thread's current GPU."""

    def checked(*arguments, device=None, **options):
        device = device or torch.device("cuda")
        if not is_gpu(device):
            raise RuntimeError("No backend type associated with device type cpu")
        check_own(device)
        return collective(*arguments, **options)

    return checked


def barrier(group=None, device_ids=None, real=dist.barrier):
    assert device_ids == [current.index], "NCCL would guess the GPU"
    real(group)


def init_process_group(backend, device_id=None, real=dist.init_process_group, **options):
    dist.asked = f"backend={backend} timeout={options.get('timeout')} device_id={device_id}"
    real("gloo", **options)


torch.cuda.is_available = lambda: True
torch.cuda.device_count = lambda: 4
torch.cuda.set_device = set_device
torch.cuda.device = selected
torch.cuda.synchronize = lambda _: None
torch.cuda.get_device_properties = lambda index: types.SimpleNamespace(uuid=f"GPU-{index}")
torch.Tensor.to = to
for name in ("empty", "zeros", "ones", "tensor"):
    setattr(torch, name, with_device(getattr(torch, name)))
for name in ("all_reduce", "all_gather", "broadcast"):
    setattr(dist, name, only_on_gpu(getattr(dist, name)))
dist.broadcast_object_list = with_objects(dist.broadcast_object_list)
dist.barrier = barrier
dist.init_process_group = init_process_group
dist.is_backend_available = lambda name: name in ("gloo", "nccl")
dist.get_backend_config = lambda group=None: "cuda:nccl"

del sys.argv[0]
runpy.run_path(sys.argv[0])
