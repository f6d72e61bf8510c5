"""Starts ranks, for `spawn()` and `mlenv run`. See docs/architecture.md.

`caller` -> `zygote`, which has imported torch -> a `supervisor` for each job -> each `rank`

The caller is `spawning`, or for `mlenv run` the `agent`, which follows a `plan` made of `flags`.
"""
