"""Fills the templates, and quotes values for each target format."""

import shlex
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import jinja2

_PACKAGE = Path(__file__).parent


def compose_text(value: object) -> str:
    """A YAML string in which Compose finds no variable."""
    import yaml

    return yaml.dump(str(value), default_style='"', width=1 << 30).strip().replace("$", "$$")


def conf_text(value: str) -> str:
    """A rabbitmq.conf value. Unquoted, `#` would start a comment."""
    return f"'{value}'" if "#" in value else value


@cache
def _environment() -> "jinja2.Environment":
    import jinja2

    environment = jinja2.Environment(
        # Inside the package in a wheel, beside it in a checkout.
        loader=jinja2.FileSystemLoader([_PACKAGE / "templates", _PACKAGE.parent / "templates"]),
        undefined=jinja2.StrictUndefined,
        autoescape=jinja2.select_autoescape(["html.j2"], default_for_string=False),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    environment.filters.update(compose=compose_text, conf=conf_text, shell=shlex.quote)
    return environment


def fill(template: str, /, **values: Any) -> str:
    return _environment().get_template(f"{template}.j2").render(values)
