"""One node's processes: the zygote, a supervisor for each job, and its ranks.

Read them in the order in which they run:

    caller      in the program that calls `spawn()`, or in `mlenv run`; describes a `local_job`
    zygote      has imported torch (`preloading`), and forks what the caller asks for
    supervisor  starts the ranks, and sees them to their end (`supervision`)
    rank        does its `work`

Each is a role, and `starting` tells how a process gets one.
"""
