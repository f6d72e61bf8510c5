"""What every layer shares: fields, values, parsers, wording and threads."""

RELEASE = "0.4.0"
