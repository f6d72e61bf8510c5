"""This host's network interfaces, and those that the user has named for gloo and NCCL."""

from __future__ import annotations

import contextlib
import socket
import struct
import sys
from collections.abc import Callable, Mapping

from mlenv.core.process import read_proc
from mlenv.core.values import censored
from mlenv.errors import ConfigError

GLOO = "GLOO_SOCKET_IFNAME"
NCCL = "NCCL_SOCKET_IFNAME"
_SIOCGIFADDR = 0x8915  # Linux's request for an interface's IPv4 address


def named_for_gloo(environ: Mapping[str, str]) -> list[str]:
    """Return the interfaces in `GLOO_SOCKET_IFNAME`, as torch reads them."""
    text = environ.get(GLOO, "")
    return text.removesuffix(",").split(",") if len(text) > 1 else []


def check_named(
    environ: Mapping[str, str], origin_of: Callable[[str], str], *, gloo: bool, nccl: bool
) -> None:
    """Refuse a named interface that this host lacks, for which torch's error misleads.

    `gloo` and `nccl` say which backends' variables matter. `origin_of` tells where one came from.
    """
    for_gloo = named_for_gloo(environ) if gloo else []
    for_nccl = environ.get(NCCL, "") if nccl else ""
    if sys.platform == "win32" or not (for_gloo or for_nccl):
        return
    present = _present_interfaces()
    if any(_without_suffix(name) not in present for name in for_gloo):
        fix = "Give exact names: gloo has none of NCCL's ^, = and prefixes"
        raise _lacking(GLOO, environ[GLOO], origin_of(GLOO), present, fix)
    if for_nccl and not _may_match_for_nccl(for_nccl, present):
        raise _lacking(NCCL, for_nccl, origin_of(NCCL), present, "Name one of them")


def _present_interfaces() -> list[str]:
    """Return those that have an address; all of them where the system does not tell."""
    return sorted(set(by_address().values()) or {name for _, name in socket.if_nameindex()})


def _without_suffix(name: str) -> str:
    return name.partition(":")[0]  # as in eth0:1


def _may_match_for_nccl(text: str, present: list[str]) -> bool:
    """Read NCCL's syntax: a list of prefixes, of exact names after =, or of exclusions after ^."""
    if text.startswith("^"):
        return True
    words = tuple(map(_without_suffix, text.removeprefix("=").split(",")))
    if text.startswith("="):
        return any(name in words for name in present)
    return any(name.startswith(words) for name in present)


def _lacking(variable: str, text: str, origin: str, present: list[str], fix: str) -> ConfigError:
    shown = text[0] + censored(text[1:])  # NCCL's may begin with =
    return ConfigError(
        f"{variable}={shown} (from {origin}) "
        f"names an interface that {socket.gethostname()} lacks, or that has no address. It has "
        f"{', '.join(present)}. {fix}, or unset the variable.",
        check="interface",
    )


def by_address() -> dict[bytes, str]:
    """Return interface names by packed address."""
    if sys.platform != "linux":
        return {}
    import fcntl

    names = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has no IPv4 address
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))
                names[reply[20:24]] = name  # the address within `struct ifreq`
    rows = map(str.split, read_proc("net/if_inet6").splitlines())
    return names | {bytes.fromhex(row[0]): row[-1] for row in rows}
