"""Reads definitions from a file or from a live broker."""

import contextlib
import json
import ssl
from collections import Counter
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from deployer.broker.definitions import SECTIONS
from deployer.broker.management import Management, mask
from deployer.errors import BadInput
from deployer.spec.document import read_text


def is_url(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


def read_export(
    source: str, login: tuple[str | None, str | None] = (None, None), ca_file: str | None = None
) -> dict[str, Any]:
    text = _download(source, login, ca_file) if is_url(source) else read_text(Path(source))

    def table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise BadInput(f"{mask(source)}: an object of these definitions has two keys {key}; merge them.")
        return found

    try:
        export = json.loads(text, object_pairs_hook=table)
    except json.JSONDecodeError as error:
        raise BadInput(
            f"{mask(source)}:{error.lineno}: not JSON ({error.msg}); export the definitions again."
        ) from None
    except (RecursionError, ValueError):
        raise BadInput(
            f"{mask(source)}: nested too deeply, or with too long a number, for RabbitMQ definitions."
        ) from None
    if not isinstance(export, dict) or not export.keys() & set(SECTIONS.values()):
        raise BadInput(f"{mask(source)}: no RabbitMQ definitions; make them with `rabbitmqctl export_definitions`.")
    return export


def _download(url: str, login: tuple[str | None, str | None], ca_file: str | None) -> str:
    try:
        parts = urlsplit(url)
        secure = parts.scheme == "https"
        address = (parts.hostname or "", parts.port or (443 if secure else 80))
    except ValueError:
        raise BadInput("Not a management URL; write http://HOST:15672, and give the login with --user.") from None
    user, password = login[0] or unquote(parts.username or ""), login[1] or unquote(parts.password or "")
    if not user or not password:
        raise BadInput("A live broker needs an administrator's login; give --user, and set MQDEPLOY_IMPORT_PASSWORD.")
    context = ssl.create_default_context(cafile=ca_file) if secure else None
    prefix = parts.path.rstrip("/").removesuffix("/definitions").removesuffix("/api")
    with contextlib.closing(Management(address[0], address, (user, password), context, address[0])) as api:
        return api.fetch("GET", f"{prefix}/api/definitions", timeout=300).decode()
