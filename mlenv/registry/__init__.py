"""From variables to values. Its core is one pure function, and one record of writes:

    resolution = resolve(variables, dotenv, group)  # precedence.py; run once for each change
    state.data.writes: dict[str, Write]             # writes.py; for the guard, reset() and sources

`get_rank()` goes through these, in order:

- `getters`: the public functions, each with a cache from `caching`.
- `current`: takes a snapshot of the process, and makes the three arguments of it.
- `precedence`: puts the sources in order. `conflicts` finds variables that contradict each other.
- `resolution`: the result, in which the first source that has a field gives its value.

`set_dist()` goes from `setters` to `state`, which holds all that changes.

`.env` goes through `dotenv_search`, `dotenv_file`, `dotenv_syntax` and `dotenv_references` to
`dotenv_keys`, where `current` looks a key up. `exports` and `loading` put keys into an environment.

`variables` has `declare()`, and `declared` what concerns all such variables together.
"""
