"""Values across ranks: `all_reduce()` and its relatives."""
