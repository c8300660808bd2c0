"""One broker's management API."""

import json
import re
import ssl
from typing import Any
from urllib.parse import quote, urlencode

import urllib3

from deployer.errors import Failure, Unreachable

# Verification is off only inside SSH or on loopback, so that an expired certificate can still be replaced.
urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)


class Rejected(Failure):
    def __init__(self, message: str, status: int, body: Any) -> None:
        super().__init__(message)
        self.status, self.body = status, body


def mask(text: str) -> str:
    """Hides the passwords in URIs."""
    return re.sub(r"(://[^/:@\s\"]*:)[^@\s\"]*@", r"\1***@", text)


class Http:
    """A server with a password. No proxy variable applies, and no redirect is followed."""

    def __init__(
        self,
        name: str,
        address: tuple[str, int],
        login: tuple[str, str],
        tls: ssl.SSLContext | None = None,
        server_name: str | None = None,
    ) -> None:
        self.name, self.address = name, address
        headers = urllib3.make_headers(basic_auth=":".join(login), basic_auth_encoding="utf-8")
        options: dict[str, Any] = {"headers": headers | {"content-type": "application/json"}, "maxsize": 8}
        self._pool: urllib3.HTTPConnectionPool
        if tls:
            options |= {"ssl_context": tls, "cert_reqs": tls.verify_mode, "server_hostname": server_name}
            self._pool = urllib3.HTTPSConnectionPool(*address, **options)
        else:
            self._pool = urllib3.HTTPConnectionPool(*address, **options)

    def fetch(self, method: str, url: str, body: Any = None, timeout: float = 30) -> bytes:
        data = None if body is None else json.dumps(body).encode()
        # One more try only where the server had closed a kept connection.
        retries = urllib3.Retry(total=1, connect=0, redirect=False, raise_on_redirect=False)
        try:
            response = self._pool.urlopen(method, url, data, retries=retries, timeout=timeout, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            cause = getattr(error, "reason", error)
            why = f"in {timeout:.0f} s" if isinstance(cause, urllib3.exceptions.ReadTimeoutError) else f"({cause})"
            raise Unreachable(f"{self.name}: no answer to {method} {url.partition('?')[0]} {why}") from None
        if response.status < 300:
            return response.data
        try:
            details = json.loads(response.data)
            reason = details.get("reason", response.reason)
        except (ValueError, AttributeError):
            details, reason = {}, response.reason
        raise Rejected(mask(f"{self.name}: {method} {url}: {str(reason).strip()}"), response.status, details)

    def close(self) -> None:
        self._pool.close()


class Management(Http):
    def call(self, method: str, path: str, *names: str, body: Any = None, timeout: float = 30, **query: str) -> Any:
        """Each {} in `path` takes one of `names`."""
        url = "/api/" + path.format(*(quote(name, safe="") for name in names))
        data = self.fetch(method, f"{url}?{urlencode(query)}" if query else url, body, timeout)
        return json.loads(data) if data else None

    def get(self, path: str, *names: str, timeout: float = 30, **query: str) -> Any:
        return self.call("GET", path, *names, body=None, timeout=timeout, **query)

    def delete(self, path: str, *names: str) -> None:
        try:
            self.call("DELETE", path, *names, timeout=120)
        except Rejected as error:
            if error.status != 404:
                raise

    def failing(self, check: str, timeout: float = 30) -> dict[str, Any] | None:
        """The details of a health check that fails."""
        try:
            self.get(f"health/checks/{check}", timeout=timeout)
        except Rejected as error:
            if error.status != 503:
                raise
            return dict(error.body)
        return None
