"""The broker's regular expressions. They are PCRE, of which Python's own module lacks named groups and `\\p{L}`."""

from collections.abc import Callable
from functools import cache


@cache
def matcher(pattern: str) -> Callable[[str], object]:
    """Raises ValueError if it is no regular expression."""
    import regex  # slow to import

    try:
        return regex.compile(pattern).search
    except (regex.error, OverflowError, RecursionError) as error:
        raise ValueError(f"not a regular expression ({error})") from None
