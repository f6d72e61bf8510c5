"""The report behind `mlenv show`. It describes a broken environment too, and never raises."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import EllipsisType
from typing import TYPE_CHECKING

from mlenv.core.fields import JOB, TOPOLOGY, AnyField, T
from mlenv.core.secrets import HIDDEN, mask
from mlenv.core.values import Value, censored
from mlenv.core.wording import format_table
from mlenv.errors import ConfigError
from mlenv.registry import exports, warnings
from mlenv.registry.checks import check_complete, check_group, checked_values
from mlenv.registry.current import Current, current
from mlenv.registry.declaration import AnyDeclaration
from mlenv.registry.declared import loggable_value, value_of
from mlenv.registry.derived import is_laptop_only
from mlenv.registry.job_keys import is_job_key
from mlenv.registry.misspellings import misspelt_names
from mlenv.registry.resolution import DEFAULT
from mlenv.registry.state import state

if TYPE_CHECKING:
    from mlenv.registry.dotenv_syntax import Entry

_HOW_TO_EXPORT = "to export it, use --env-file, MLENV_DOTENV or load_dotenv()"


@dataclass
class FieldRow:
    """One of mlenv's fields, with the values that lost to the one in force."""

    value: object = None
    source: str = "unset"
    shadowed: list[dict[str, str]] = field(default_factory=list)


@dataclass
class VariableRow:
    """A declared variable."""

    value: object = None
    source: str = "unset"
    doc: str = ""


@dataclass
class KeyRow:
    """A key of `.env`. Its value may be a secret."""

    source: str
    exported: bool = False  # it is in the environment, or `init()` would put it there
    note: str = ""


@dataclass
class DotenvRow:
    """The `.env` files, or where mlenv has looked for one."""

    files: list[str] = field(default_factory=list)
    searched: str = "see the error"
    keys: dict[str, KeyRow] = field(default_factory=dict)


@dataclass
class Report:
    """As a dict, this is what `mlenv show --json` prints."""

    launcher: str | None = None
    why: str = "it depends on a value that is in error"
    fields: dict[str, FieldRow] = field(default_factory=dict)
    variables: dict[str, VariableRow] = field(default_factory=dict)
    dotenv: DotenvRow = field(default_factory=DotenvRow)
    warnings: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def noting_errors(self) -> Iterator[None]:
        """Let an error end only the block, and list it once."""
        try:
            yield
        except ConfigError as error:
            if str(error) not in self.errors:
                self.errors.append(str(error))


def report() -> Report:
    """Describe this process. An error leaves out only the parts that depend on it."""
    result = Report(
        fields={each.name: FieldRow() for each in (*TOPOLOGY, *JOB)},
        variables={name: VariableRow(doc=each.doc) for name, each in state.data.declared.items()},
    )
    with result.noting_errors():
        now = current()
        result.dotenv = DotenvRow(now.dotenv.paths(), now.dotenv.searched)
        for name, row in result.variables.items():
            with result.noting_errors():
                _fill_variable(row, now.data.declared[name], now)
        with result.noting_errors():
            for entry in filter(_is_a_name, now.keys.entries().values()):
                key = result.dotenv.keys[mask(entry.key)] = KeyRow(entry.source)
                with result.noting_errors():
                    key.note = mask(_why_not_exported(entry, now))
                    key.exported = not key.note
        resolution = now.resolution
        for each in (*TOPOLOGY, *JOB):
            with result.noting_errors():
                _fill_field(result.fields[each.name], each, now)
        result.warnings += [*warnings.about_dotenv(now), *misspelt_names(now)]
        result.launcher, result.why = resolution.launcher()
        result.warnings += warnings.about_being_alone(resolution)
        check_complete(checked_values(resolution), resolution)
        check_group(resolution, "init()")
    return result


def _is_a_name(entry: Entry) -> bool:
    """Tell whether a key is safe to show. A pasted token or certificate may parse as keys too."""
    if not entry.key.isidentifier():
        return False
    has_sound_value = (entry.text or "").strip("=") != "" and not entry.problem
    return entry.key.isupper() or has_sound_value


def _why_not_exported(entry: Entry, now: Current) -> str:
    in_environ = now.environ.texts.get(entry.key)
    if in_environ is not None and in_environ == entry.text:
        return ""
    if in_environ is not None and not exports.is_exported(entry, now):
        return "the environment has another value"
    if entry.waits_for_roll_call and exports.is_exported(entry, now):
        return ""
    if exports.why_refused(entry) or (entry.text is None and entry.problem):
        return f"it {entry.problem}"
    if not (entry.is_named or is_job_key(entry.key)):
        return _HOW_TO_EXPORT
    if not exports.is_exported(entry, now):
        return "the launcher decides it" if entry.text else "it has no value"
    if is_laptop_only(exports.as_value(entry), now.resolution):
        return "this job has several nodes"
    return ""


def _fill_field(row: FieldRow, field: AnyField, now: Current) -> None:
    for other in now.resolution.shadowed(field):
        row.shadowed.append({"value": _cut_short(other, now) or other.text, "source": other.source})
    if value := now.resolution.value_or_default(field):
        row.source = value.source
        parsed = value.get()
        row.value = _cut_short(value, now) or parsed


def _cut_short(value: Value[T], now: Current) -> str | None:
    """Return what may be shown of a text that holds a secret or, if it is `.env`'s, other keys."""
    in_file = now.keys.read(value.field)  # whoever has copied it to the environment
    is_files = in_file is not None and in_file.text == value.text
    shown = censored(value.text) if is_files else mask(value.text)
    if shown == value.text:
        return None
    return HIDDEN if value.field.secret else shown


def _fill_variable(row: VariableRow, declaration: AnyDeclaration, now: Current) -> None:
    value = value_of(declaration, now)
    if value is not None:
        row.source = value.source
    elif not isinstance(declaration.default, EllipsisType):
        row.source = DEFAULT
    loggable = loggable_value(declaration, now)
    row.value = (value and _cut_short(value, now)) or loggable


def _cell(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(_cell, value))
    text = "-" if value is None else str(value)
    return text if text.isprintable() else repr(text)


def _field_table(report: Report) -> str:
    rows = [["field", "value", "source", "shadows"]]
    for name, row in report.fields.items():
        shadows = ", ".join(f"{other['value']} ({other['source']})" for other in row.shadowed)
        rows.append([name, _cell(row.value), row.source, shadows])
    return format_table(rows)


def _variable_table(report: Report) -> str:
    rows = [[name, _cell(row.value), row.source, row.doc] for name, row in report.variables.items()]
    return format_table([["variable", "value", "source", "doc"], *rows])


def _key_table(report: Report) -> str:
    rows = [["key", "line", "exported", "note"]]
    for key, row in report.dotenv.keys.items():
        rows.append([_cell(key), row.source, "yes" if row.exported else "no", row.note])
    return format_table(rows)


def render(report: Report) -> str:
    """Return the report as `mlenv show` prints it."""
    files = ", ".join(report.dotenv.files) or f"none ({report.dotenv.searched})"
    heading = f"launcher: {report.launcher or '?'} ({report.why})\n.env: {files}"
    sections = [heading, _field_table(report)]
    if report.variables:
        sections.append(_variable_table(report))
    if report.dotenv.keys:
        sections.append(_key_table(report))
    sections += [f"warning: {message}" for message in report.warnings]
    sections += [f"error: {message}" for message in report.errors]
    return mask("\n\n".join(sections))


def explain() -> str:
    """Return each field and declared variable with its source, and why this launcher won.

    This is the text of `mlenv show`. It lists errors instead of raising them, and hides secrets.

    Example:
        env.print_master(env.explain())
    """
    return render(report())
