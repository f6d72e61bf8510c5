def describe(rank):
    if rank == 0:
        return "master"
    return "worker"
