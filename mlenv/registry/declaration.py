"""What a call of `declare()` says, and the checks on that."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
import typing
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from types import EllipsisType, SimpleNamespace
from typing import Any, Generic, cast

from mlenv.core.fields import STANDARD_VARIABLES, Field, T
from mlenv.core.secrets import HIDDEN
from mlenv.core.values import Value, censored
from mlenv.errors import ConfigError
from mlenv.registry.conversions import Conversion, conversion_for

Place = SimpleNamespace  # in which 0.2.0 has pickled a declaration's last three fields


@dataclass(frozen=True, repr=False, eq=False)
class Declaration(Generic[T]):
    """The arguments of a `declare()`, and where it was called. Stored pickles name this class."""

    name: str
    kind: object  # the argument `type`
    default: T | EllipsisType  # `...` if there is none
    doc: str
    same_on_all_ranks: bool
    secret: bool
    site: str  # of the call
    module: str
    file: str

    def __getstate__(self) -> dict[str, object]:
        """Leave the cached properties out of a pickle."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def __setstate__(self, state: dict[str, object]) -> None:
        """Load a pickle, also one that has a `Place`."""
        place = state.pop("place", Place())
        vars(self).update(state | vars(place))

    @property
    def call(self) -> str:
        return f"declare({self.name!r}) at {self.site}"

    @functools.cached_property
    def conversion(self) -> Conversion:
        if conversion := conversion_for(self.kind):
            return conversion
        raise ConfigError(
            f"{self.call} has the type {_name_of(self.kind)}. Use str, int, float, bool, Path, an "
            "Enum, a Literal, a list or tuple of those such as list[int], or a function from text."
        )

    @functools.cached_property
    def field(self) -> Field[T]:
        conversion = self.conversion

        def parse(text: str) -> T:
            try:
                return cast(T, conversion.parse(text))  # as `declare()` is typed
            except ValueError:
                if not self.secret and censored(text) == text:
                    raise
            # The conversion's own words may quote the text.
            raise ValueError(
                f"is no {_name_of(self.kind)}. Correct it; in .env, give each key a line of its "
                "own, and close every quote"
            )

        ending = f": {self.doc}" if self.doc else "."
        if_unset = f", and {self.call} gives it no default. Set it{ending}"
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
        if self.conversion.is_custom or self.default is None or self.default is ...:
            return self
        if type(self.default) is self.kind:
            return self
        return replace(self, default=cast(T, self._of_its_type(self.default)))

    def _of_its_type(self, default: object) -> object:
        """Return a default as the declared type, if it can be that without a loss."""
        kind = self.kind
        conversion = self.conversion
        is_bool_for_number = isinstance(default, bool) and kind is not bool
        is_class = isinstance(kind, type) and typing.get_origin(kind) is None
        if is_class and isinstance(default, cast(type, kind)) and not is_bool_for_number:
            return default
        if conversion.is_custom:
            return default
        if isinstance(default, list | tuple) and (kinds := _item_kinds(kind, len(default))):
            items = zip(kinds, default, strict=False)
            container = cast(type, typing.get_origin(kind))
            return container(replace(self, kind=each)._of_its_type(item) for each, item in items)
        source = f"the default of {self.call}"
        if isinstance(default, str):
            return Value(self.field, self.name, default, source).get()
        with contextlib.suppress(ValueError):
            converted = conversion.parse(conversion.format(default))
            if converted == default:  # such as 1 for a float
                return converted
        raise ConfigError(
            f"{self.name}={HIDDEN if self.secret else repr(default)} (from {source}) is no "
            f"{_name_of(kind)}. Correct the default or the type."
        )

    def after(self, earlier: AnyDeclaration | None) -> Declaration[T]:
        """Return what holds for the name once this has followed `earlier`."""
        # A module may change its mind. It is known by file too, since a script can be imported.
        if earlier is None or self.module == earlier.module or self.file == earlier.file:
            return self
        merged = replace(
            self,
            doc=self.doc or earlier.doc,
            secret=self.secret or earlier.secret,
            same_on_all_ranks=self.same_on_all_ranks or earlier.same_on_all_ranks,
        )
        if self.kind != earlier.kind or self.default != earlier.default:
            now = _summary(self, merged.secret)
            then = _summary(earlier, merged.secret)
            raise ConfigError(
                f"{self.call} gives {now}, but {earlier.call} gave {then}. "
                "Declare it once, and import it from there."
            )
        return merged.checked()


AnyDeclaration = Declaration[Any]


def _item_kinds(kind: object, count: int) -> Iterable[object] | None:
    """Return the types of the items, if `kind` is a list or a tuple that can have `count`."""
    container = typing.get_origin(kind)
    kinds = typing.get_args(kind)
    if container is list or (container is tuple and kinds[-1] is ...):
        return itertools.repeat(kinds[0])
    return kinds if container is tuple and len(kinds) == count else None


def _summary(declaration: AnyDeclaration, is_secret: bool) -> str:
    if isinstance(declaration.default, EllipsisType):
        return f"{_name_of(declaration.kind)} with no default"
    default = HIDDEN if is_secret else repr(declaration.default)
    return f"{_name_of(declaration.kind)} with the default {default}"


def _name_of(kind: object) -> str:
    if hasattr(kind, "__args__"):  # such as list[int]
        return repr(kind).replace("typing.", "")
    return getattr(kind, "__name__", repr(kind))
