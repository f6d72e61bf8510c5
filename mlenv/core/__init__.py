"""What every layer shares: fields, values, parsers, wording and threads."""
