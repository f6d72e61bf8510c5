"""The text that mlenv's own fields accept.

A parser raises `ValueError` with the second half of a sentence: what is wrong, then the fix.
"""

LOOPBACK = "127.0.0.1"
LONGEST_WAIT = 10 * 365 * 86400.0  # longer ones overflow the clocks of threads and of torch
_LARGEST_INT = 2**31 - 1  # torch keeps ranks in a C int


def is_digits(text: str) -> bool:
    """Tell whether `text` is a plain decimal number. `int()` also takes `1_0` and `+1`."""
    return text.isascii() and text.isdigit() and len(text) < 20


def _number_between(text: str, lowest: int, highest: int = _LARGEST_INT) -> int:
    if is_digits(text) and lowest <= int(text) <= highest:
        return int(text)
    problem = "is out of range" if is_digits(text.removeprefix("-")) else "is not a whole number"
    limit = "up" if highest == _LARGEST_INT and not is_digits(text) else f"to {highest}"
    raise ValueError(f"{problem}. Use a number from {lowest} {limit}")


def parse_index(text: str) -> int:
    return _number_between(text, 0)


def parse_count(text: str) -> int:
    return _number_between(text, 1)


def parse_switch(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("is not a switch. Use 1, true, yes or on, or 0, false, no or off")
    return text.lower() in ("1", "true", "yes", "on")


def parse_seconds(text: str) -> float:
    try:
        if 0 < float(text) < float("inf"):
            return min(float(text), LONGEST_WAIT)
    except ValueError:
        pass
    raise ValueError("is not a time. Use a positive number of seconds")


def parse_seconds_or_zero(text: str) -> float:
    return 0.0 if set(text) <= set("0.") and "0" in text else parse_seconds(text)


def parse_port(text: str) -> int:
    if text.startswith(("tcp://", "udp://", "sctp://")):
        raise ValueError(
            "is no port: a Kubernetes Service named 'master' injected it. Set MASTER_PORT to a "
            "number in the pod spec, rename the Service, or set enableServiceLinks: false"
        )
    return _number_between(text, 1, 65535)


def _is_name(text: str) -> bool:
    return bool(text) and all(character.isalnum() or character in ".-_" for character in text)


def parse_host(text: str) -> str:
    """Return a host name or an address; an IPv6 address loses its brackets."""
    if text.count(":") > 1 and "/" not in text:
        import ipaddress

        address = text[1:-1] if text[0] + text[-1] == "[]" else text
        try:
            ipaddress.IPv6Address(address)
        except ValueError:
            pass
        else:
            # `ipaddress` takes any text for the interface, a second address included.
            if _is_name(address.partition("%")[2] or "none"):
                return address
    elif _is_name(text):
        return text
    raise ValueError(
        "is not a host. Use one host name or IP address, such as node01, 10.0.0.1 or ::1, "
        "with no scheme; the port goes in MASTER_PORT"
    )


def split_tcp_url(url: str) -> tuple[str, int]:
    host, _, port = url.removeprefix("tcp://").partition("?")[0].rstrip("/").rpartition(":")
    try:
        return parse_host(host), parse_port(port)
    except ValueError:
        raise ValueError("lacks a valid host or port. Use tcp://HOST:PORT") from None


def parse_init_method(text: str) -> str:
    scheme, separator, rest = text.partition("://")
    if not (separator and scheme[:1].isalpha() and text.isprintable() and " " not in scheme) or (
        scheme == "file" and not rest
    ):
        raise ValueError("is not an init method. Use env://, tcp://HOST:PORT or file:///PATH")
    if scheme == "tcp":
        split_tcp_url(text)
    return text


def is_loopback(host: str) -> bool:
    """Tell from the text alone whether `host` can only ever mean this machine."""
    host = host.lower().removeprefix("::ffff:")
    if host.startswith("127.") and is_digits(host.replace(".", "")):
        return True
    names = ("localhost", "localhost.localdomain", "ip6-localhost")
    return host.rstrip(".") in names or host in ("::1", "0:0:0:0:0:0:0:1", "0.0.0.0", "::")
