"""What every layer shares: fields, values, parsers, wording, threads, waits and the log."""

RELEASE = "0.4.0"
