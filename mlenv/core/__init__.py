"""What every layer shares: fields, values, wording, printing, threads, waits and the log.

Start with `fields.py`, which lists all that the registry knows, and then `values.py`.
"""

RELEASE = "0.5.0"
