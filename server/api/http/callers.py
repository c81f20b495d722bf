"""Which Host and Origin headers come from a program on this machine, or from a page that the user named."""

import re
import socket
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address

from mlx_fill.configs.http import HttpSettings

# Reserved endings, under which nobody can register a name. Containers know this machine by the first.
PRIVATE_ENDINGS = (".internal", ".localhost")
# Electron, Tauri and VS Code serve their own windows from these. No web page has such an origin.
DESKTOP_SCHEMES = ("app", "tauri", "vscode-file", "vscode-webview")
WEB_SCHEMES = ("http", "https")

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]{2,45})\]|(\w[\w.-]{0,253}))(?::\d{0,5})?", re.ASCII)


def _address(name: str) -> IPv4Address | IPv6Address | None:
    with suppress(ValueError):
        return ip_address(name)
    return None


def is_loopback(name: str) -> bool:
    address = _address(name)
    return address.is_loopback if address else name == "localhost"


def host_name(authority: str) -> str:
    """The name in `name`, `name:port` or `[address]:port`. It is empty for any other text."""
    match = _AUTHORITY.fullmatch(authority.lower())
    return (match[1] or match[2]).removesuffix(".") if match else ""


def _without_port(entry: str) -> str:
    """Unlike a header, a setting may hold a wildcard, or an IPv6 address without brackets."""
    return host_name(entry) or (entry.partition(":")[0] if entry.count(":") == 1 else entry)


def _any_of(patterns: Iterable[str]) -> re.Pattern[str]:
    """A `*` that starts a name stands for any text. Elsewhere it stops at a dot.

    So `http://10.0.0.*` does not take `http://10.0.0.1.example.com`, which anyone could own.
    """

    def expression(pattern: str) -> str:
        first, *rest = pattern.lower().split("*")
        text = re.escape(first)
        for piece in rest:
            text += (".*" if not text or text.endswith("://") else "[^.]{0,63}") + re.escape(piece)
        return text

    return re.compile("|".join(map(expression, patterns)) or "(?!)")


class Callers:
    def __init__(self, settings: HttpSettings) -> None:
        self._keyed = settings.api_key is not None
        self._public = not is_loopback(settings.host)
        own_names = [settings.host, *([socket.gethostname()] if self._public else [])]
        self._hosts = _any_of(filter(None, map(_without_port, [*own_names, *settings.allowed_hosts])))
        self._origins = _any_of(origin.rstrip("/") for origin in settings.allowed_origins)

    def knows_host(self, authority: str) -> bool:
        """This stops DNS rebinding, in which a web page points a name of its own at this machine."""
        name = host_name(authority)
        return (
            self._keyed  # Such a page does not have the key.
            or is_loopback(name)
            or name.endswith(PRIVATE_ENDINGS)
            or (self._public and _address(name) is not None)
            or self._hosts.fullmatch(name) is not None
        )

    def knows_origin(self, origin: str, host: str) -> bool:
        scheme, separator, authority = origin.lower().partition("://")
        name = host_name(authority)
        is_local = authority == host.lower() or is_loopback(name) or name.endswith(".localhost")
        return (
            (scheme in WEB_SCHEMES and is_local)
            or (scheme in DESKTOP_SCHEMES and bool(separator))
            or self._origins.fullmatch(origin.lower()) is not None
        )
