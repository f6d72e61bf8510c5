"""From variables to values: `state` holds all that changes, `precedence` chooses among the sources,
and `current` puts the two together for the getters. See docs/architecture.md.
"""
