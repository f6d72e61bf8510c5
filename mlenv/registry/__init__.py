"""From variables to values. Its core is one pure function, and one record of writes:

    resolution = resolve(variables, dotenv, group)  # precedence.py; run once for each change
    state.data.writes: dict[str, Write]             # writes.py; for the guard, reset() and sources

`get_rank()` goes through these, in order:

- `getters`: the public functions, each with a cache from `caching`.
- `current`: takes a snapshot of the process, and makes the three arguments of it.
- `precedence`: puts the sources in order. `mlenv.detection` reads the launchers' variables for it,
  such as SLURM_PROCID. `conflicts` finds contradictions, and `derived` adds what follows.
- `resolution`: the result, in which the first source that has a field gives its value.

`set_dist()` goes from `setters` to `state`, which writes to `os.environ` and records that. For the
next getter, `current` turns the record into `Variables.assigned`, which beats every launcher.
`inheritance` has the note, MLENV_EXPORTED, that tells a child process of such writes.

`.env` goes through `dotenv_search`, `dotenv_file`, `dotenv_syntax` and `dotenv_references` to
`dotenv_keys`, where `current` looks a key up. Reading exports nothing. `exports` does that for
`init()` and new ranks, from a found file only the `job_keys`, and `loading` for `load_dotenv()`.

`variables` has `declare()`, `declaration` its arguments, and `declared` the values of all such
variables. These come from `Current.setting()`, and do not go through `precedence`.
"""
