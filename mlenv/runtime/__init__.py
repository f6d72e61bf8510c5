"""From `init()` to `shutdown()`: the group, stalls, stopping together, and values across ranks.

Most modules import torch inside functions, so that a bad setting is reported before that wait.
"""
