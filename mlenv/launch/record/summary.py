"""The words of a job's summary."""

from __future__ import annotations

from mlenv.core.wording import format_table, on_one_line
from mlenv.launch.record.history import History, PastAttempt, Result

_MOST_ROWS = 20
_LONGEST_CAUSE = 300


def summary(history: History, result: Result) -> str:
    """Return a line on the whole job, one on each attempt that ended early, and on bad nodes."""
    count = history.attempts[-1].attempt.number
    attempts = "1 attempt" if count == 1 else f"{count} attempts"
    lines = [
        f"{result.value} after {attempts} in {duration(history.seconds)}; "
        f"at least {duration(history.lost_seconds)} went to stalls and restarts, "
        "beside any work that was done again."
    ]
    rows = [_row(past) for past in history.attempts if past.cause]
    if len(rows) > _MOST_ROWS:
        lines.append(f"({len(rows) - _MOST_ROWS} earlier attempts are not listed)")
    lines += format_table(rows[-_MOST_ROWS:]).splitlines()
    lines += [_about_bad_node(history, host) for host in _bad_nodes(history)]
    return "\n  ".join(lines)


def duration(seconds: float) -> str:
    """Return `42 s`, `16 min 05 s` or `9 h 40 min`."""
    minutes, whole_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes:02} min"
    if minutes:
        return f"{minutes} min {whole_seconds:02} s"
    return f"{whole_seconds} s"


def _row(past: PastAttempt) -> list[str]:
    cause = on_one_line(past.cause)
    if len(cause) > _LONGEST_CAUSE:
        cause = f"{cause[:_LONGEST_CAUSE]}..."
    return [f"attempt {past.attempt.number}", duration(past.seconds), cause]


def _bad_nodes(history: History) -> list[str]:
    """Return the hosts that were at fault in two attempts in a row, each once."""
    verdicts = (past.verdict for past in history.failures if past.verdict)
    return list(dict.fromkeys(verdict.host for verdict in verdicts if verdict.is_node_bad))


def _about_bad_node(history: History, host: str) -> str:
    failures = history.failures
    own = [past for past in failures if past.verdict and past.verdict.host == host]
    if len(own) < len(failures):
        share = f"{len(own)} of the {len(failures)} failures were on {host}"
    elif len(own) == 2:
        share = f"Both failures were on {host}"
    else:
        share = f"All {len(own)} failures were on {host}"

    found_in = next(past for past in own if past.verdict and past.verdict.is_node_bad)
    later = [past.attempt for past in history.attempts if past.began > found_in.began]
    if any(host in attempt.left_out for attempt in later):
        return f"{share}, which was then left out."
    if any(host in attempt.hosts for attempt in later):
        return f"{share}, which could not be left out. Keep it out of the next job."
    return f"{share}. Keep it out of the next job."
