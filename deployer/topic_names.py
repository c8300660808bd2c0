"""The names of the exchanges and queues behind a topic. Clients in any language rely on them."""

import re

DEAD_KEY = "mqdeploy-dead"
KEY_HEADER = "mqdeploy-key"  # a retry overwrites the routing key
MILLISECONDS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}


def span(milliseconds: int) -> str:
    """In the largest unit that fits, so that 60s and 1m are one name."""
    unit = next(unit for unit, size in MILLISECONDS.items() if milliseconds % size == 0)
    return f"{milliseconds // MILLISECONDS[unit]}{unit}"


def name(topic: str, *parts: object) -> str:
    return ":".join(map(str, (topic, *parts)))


def delayed(topic: str, delay: str | float) -> str:
    """`delay` is in seconds, or text such as 10s."""
    if isinstance(delay, str):
        found = re.fullmatch(r"(\d+)(ms|[dhms])", delay)
        return name(topic, "delay", span(int(found[1]) * MILLISECONDS[found[2]]) if found else delay)
    return name(topic, "delay", span(round(delay * 1000)))


def retry_key(failures: int) -> str:
    return f"mqdeploy-retry-{failures}"
