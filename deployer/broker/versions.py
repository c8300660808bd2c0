"""Everything that differs between RabbitMQ versions."""

from dataclasses import dataclass
from datetime import date


@dataclass(frozen=True)
class Series:
    name: str
    official: str  # the release whose official image is the default
    packaged: str | None  # the release that `images build` can make
    support_ends: date
    upgrades_to: tuple[str, ...]
    mirroring: bool = False
    delivery_limit: bool = True  # quorum queues drop a message after 20 deliveries, unless told not to
    stable_khepri: bool = False
    strict: bool = False  # needs Khepri, and denies non-durable shared queues


SERIES = {
    series.name: series
    for series in (
        Series("3.13", "3.13.7", "3.13.7", date(2024, 9, 17), ("4.0", "4.1", "4.2"), True, delivery_limit=False),
        Series("4.0", "4.0.9", "4.0.5", date(2025, 4, 15), ("4.1", "4.2")),
        Series("4.1", "4.1.8", "4.1.3", date(2026, 1, 31), ("4.2",)),
        Series("4.2", "4.2.8", "4.2.5", date(2026, 7, 31), ("4.3",), stable_khepri=True),
        Series("4.3", "4.3.5", None, date(2026, 11, 30), (), stable_khepri=True, strict=True),
    )
}
DEFAULT = "4.2"


def series_name(version: str) -> str:
    return ".".join(version.split(".")[:2])


def series_of(version: str) -> Series:
    return SERIES[series_name(version)]


def numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split("."))
