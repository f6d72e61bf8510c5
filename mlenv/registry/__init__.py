"""From variables to values. Read it in the order in which `get_rank()` goes through it:

- `getters`: the public functions, each with a cache from `caching`.
- `current`: takes a snapshot of the process, and sorts its variables by who wrote them.
- `precedence`: puts the sources in order. `conflicts` finds variables that contradict each other.
- `resolution`: the result, in which the first source that has a field gives its value.

The other direction is `setters`, and `exports` for `.env`. Both write through `state`, which holds
all that changes, and notes each write in its `journal`. `variables` has `declare()`.
"""
