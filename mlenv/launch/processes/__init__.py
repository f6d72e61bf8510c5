"""One node's processes: the zygote, a supervisor for each job, and its ranks."""
