"""One node's processes: the zygote, a supervisor for each job, and its ranks.

Read them in the order in which they run:

    caller      in the program that calls `spawn()`, or in `mlenv run`; describes a `local_job`
    zygote      forks what the caller asks for, and so imports torch only once (`preloading`)
    supervisor  starts the ranks, and sees them to their end (`supervision`)
    rank        a plain `python` with the `startup_hook`, or a fork that does its `work`

`starting` tells how a process gets its role.
"""
