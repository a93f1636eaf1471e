"""Who may ask: the holders of a key, and no web page that was not let in."""

import hmac
import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass

from starlette.datastructures import Headers

from lmkin.errors import UsageError
from lmkin.serving.protocol import Refusal

_HOST = r"(?P<host>\[[0-9a-f:.]+\]|[^\s/:@*?#\[\]]+)(:\d+)?"
_ORIGIN = re.compile(rf"[a-z][a-z0-9+.-]*://{_HOST}")
# No stranger can point these at this machine. By the last two, a container reaches the machine that it runs on.
_OWN_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")


@dataclass(frozen=True)
class Access:
    keys: Sequence[str]
    origins: Sequence[str]
    """As browsers write them, or `*`."""
    host: str | None
    """The name that it listens under, if that is on loopback. Elsewhere, it cannot know all its names."""

    def key_of(self, headers: Headers) -> str:
        """Each protocol has its header, and some clients fill both."""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for given in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            for key in self.keys:
                if hmac.compare_digest(given.strip().encode("latin-1"), key.encode()):
                    return key
        if self.keys:
            message = "Send the server's key as `Authorization: Bearer KEY` or `x-api-key: KEY`."
            raise Refusal(401, message, code="invalid_api_key")
        return ""

    def check_page(self, headers: Headers) -> None:
        """Any page can post to loopback, and one whose name has been pointed there can read the answer too."""
        origin, host = headers.get("origin"), headers.get("host", "localhost").lower()
        is_own = self._is_own(host)
        if self.host is not None and not is_own and _name(host) not in map(_name, self.origins):
            message = f"This server is not {host[:100]!r}. Behind a proxy, give its address as --allow-origin."
            raise Refusal(403, message, code="host_not_allowed")
        if (
            origin is not None
            and {origin, "*"}.isdisjoint(self.origins)
            and not (is_own and origin == f"http://{host}")
        ):
            message = f"Web pages may not use this server. To let one in, give --allow-origin {origin[:100]}"
            raise Refusal(403, message, code="origin_not_allowed")

    def _is_own(self, host: str) -> bool:
        name = _name(host)
        try:
            address = ipaddress.ip_address(name.strip("[]"))
        except ValueError:
            return name in (*_OWN_NAMES, self.host) or name.endswith(".localhost")
        return address.is_loopback or address.is_unspecified


def _name(address: str) -> str:
    found = _ORIGIN.fullmatch(address) or re.fullmatch(_HOST, address)
    return found["host"].removesuffix(".") if found else address


def checked_keys(given: str | Sequence[str]) -> list[str]:
    keys = [key.strip() for key in ([given] if isinstance(given, str) else given)]
    if not all(key and key.isascii() and key.isprintable() for key in keys):
        raise UsageError("An API key must be printable ASCII, and not empty. Give none to serve without one.")
    return keys


def checked_origins(given: str | Sequence[str]) -> list[str]:
    origins = [origin.strip().lower().removesuffix("/") for origin in ([given] if isinstance(given, str) else given)]
    for origin in origins:
        if origin != "*" and not _ORIGIN.fullmatch(origin):
            raise UsageError(f"An origin is like https://example.com or http://localhost:3000, not {origin!r}.")
    return [origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.split(":")[0], "")) for origin in origins]
