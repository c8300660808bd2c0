"""Files that hold secrets."""

import os
from pathlib import Path
from typing import Literal


def write_private(path: Path, content: bytes, mode: Literal["wb", "xb"]) -> None:
    """For its owner alone from its first byte."""
    with open(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)
