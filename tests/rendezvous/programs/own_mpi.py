"""own_mpi.py LIBRARY: uses MPI itself, inside a second init()."""

import ctypes
import os
import sys

from mlenv import env

env.init()
env.shutdown()
with env.init() as ctx:
    mpi = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
    assert mpi.MPI_Init(None, None) == 0
    if ctx.launcher == "openmpi":
        world = ctypes.byref(ctypes.c_char.in_dll(mpi, "ompi_mpi_comm_world"))
    else:
        world = 0x44000000
    size = ctypes.c_int()
    assert mpi.MPI_Barrier(world) == mpi.MPI_Comm_size(world, ctypes.byref(size)) == 0
    os.write(1, b"MPI size %d\n" % size.value)
    env.barrier()
    mpi.MPI_Finalize()
