"""What a call of `declare()` says, and how that fits with an earlier call for the same name."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Any, Generic, cast

from mlenv.core.fields import STANDARD_VARIABLES, Field, T
from mlenv.core.values import HIDDEN, Value, without_other_keys
from mlenv.errors import ConfigError
from mlenv.registry.conversions import Conversion, conversion_for


@dataclass(frozen=True, repr=False, eq=False)
class Declaration(Generic[T]):
    name: str
    kind: object
    default: T | EllipsisType
    doc: str
    same_on_all_ranks: bool
    secret: bool
    site: str  # of the call
    module: str
    file: str

    @property
    def call(self) -> str:
        return f"declare({self.name!r}) at {self.site}"

    @property
    def conversion(self) -> Conversion:
        if conversion := conversion_for(self.kind):
            return conversion
        raise ConfigError(
            f"{self.call} has the type {_name_of(self.kind)}. Use str, int, float, bool, Path, an "
            "Enum, a list of those such as list[int], or a function from text."
        )

    @property
    def field(self) -> Field[T]:
        conversion = self.conversion

        def parse(text: str) -> T:
            try:
                return cast(T, conversion.parse(text))  # as `declare()` is typed
            except ValueError:
                if without_other_keys(text) == text:
                    raise
            # The conversion's own words may quote the text.
            raise ValueError(
                f"is no {_name_of(self.kind)}. Correct it; in .env, give each key a line of its "
                "own, and close every quote"
            )

        if_unset = f", and {self.call} gives it no default. Set it" + (
            f": {self.doc}" if self.doc else "."
        )
        return Field(
            self.name, self.name, parse, default=self.default, if_unset=if_unset, secret=self.secret
        )

    def checked(self) -> Declaration[T]:
        """Refuse what cannot work, and read a default that was given as text."""
        if not (isinstance(self.name, str) and re.fullmatch(r"[A-Za-z_]\w*", self.name, re.ASCII)):
            raise ConfigError(f"{self.call} has a bad name. Use letters, digits and underscores.")
        if self.name in STANDARD_VARIABLES or self.name.startswith("MLENV_"):
            raise ConfigError(
                f"{self.call} names one of mlenv's own variables. Use its getter, or another name."
            )
        if self.secret and self.same_on_all_ranks:
            raise ConfigError(
                f"{self.call} makes it both secret and same_on_all_ranks, but comparing would put "
                "it into the store. Leave out same_on_all_ranks."
            )
        if self.conversion.is_custom or self.kind is str or type(self.default) is not str:
            return self
        source = f"the default of {self.call}"
        return replace(self, default=Value(self.field, self.name, self.default, source).get())

    def after(self, earlier: AnyDeclaration | None) -> Declaration[T]:
        """Return what holds for the name once this has followed `earlier`."""
        # By file too, since a script can also be imported.
        if earlier is None or self.module == earlier.module or self.file == earlier.file:
            return self
        merged = replace(
            self,
            doc=self.doc or earlier.doc,
            secret=self.secret or earlier.secret,
            same_on_all_ranks=self.same_on_all_ranks or earlier.same_on_all_ranks,
        )
        if self.kind != earlier.kind or self.default != earlier.default:
            now, then = (_summary(each, merged.secret) for each in (self, earlier))
            raise ConfigError(
                f"{self.call} gives {now}, but {earlier.call} gave {then}. "
                "Declare it once, and import it from there."
            )
        return merged.checked()


AnyDeclaration = Declaration[Any]


def _summary(declaration: AnyDeclaration, is_secret: bool) -> str:
    if isinstance(declaration.default, EllipsisType):
        return f"{_name_of(declaration.kind)} with no default"
    default = HIDDEN if is_secret else repr(declaration.default)
    return f"{_name_of(declaration.kind)} with the default {default}"


def _name_of(kind: object) -> str:
    return repr(kind) if hasattr(kind, "__args__") else getattr(kind, "__name__", repr(kind))
