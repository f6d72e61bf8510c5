"""What every layer shares: fields, values, parsers, wording and threads."""

RELEASE = "0.3.1"
