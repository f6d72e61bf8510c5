"""Starts ranks, for `spawn()` and `mlenv run`. See docs/architecture.md.

- `spawning.py` is `spawn()`.
- `agent.py` is `mlenv run`. It follows a `plan.py` made of `flags.py`, and its loop has the
  `attempts.py` that the nodes agree on. `placement/` says which node this is.
- `record/` is what `mlenv run` says and writes about a job.
- `nodes/` is how the agents of several nodes meet. It is loaded only for such a job.
- `processes/` starts and ends the ranks of one node, for both.
"""
