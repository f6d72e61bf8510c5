"""Starts ranks, for `spawn()` and `mlenv run`. See docs/architecture.md.

caller (`launch`) -> `zygote`, which has imported torch -> a `supervisor` per job -> each `rank`
"""
