"""Values across ranks: `all_reduce()` and its relatives.

Start with `collectives.py`, the public calls. One rule holds throughout: a fault on one rank is
raised on every rank, since the others would otherwise wait for it in a collective.
"""
