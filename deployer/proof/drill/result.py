"""A drill's result, as JSON, JUnit and a web page."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Any

from deployer.proof.drill.history import History
from deployer.proof.drill.judge import Judgement
from deployer.proof.junit import Case, junit
from deployer.templating import fill

_WIDTH, _HEIGHT, _MOST_BARS = 900, 120, 450


@dataclass(frozen=True)
class Outcome:
    name: str
    judgement: Judgement
    history: History = field(repr=False)

    @property
    def summary(self) -> str:
        it = self.judgement
        facts = f"{it.verdict}, outage {it.outage_s:.2f} s, {it.confirmed} confirmed, {it.lost} lost"
        return "; ".join([facts, *it.reasons])


@dataclass(frozen=True)
class DrillResult:
    cluster: str
    scenarios: list[Outcome]
    seed: int | None = None

    @property
    def passed(self) -> bool:
        return all(outcome.judgement.verdict == "pass" for outcome in self.scenarios)

    def as_json(self) -> dict[str, Any]:
        scenarios = [
            {"name": it.name}
            | asdict(it.judgement)
            | {"events": [event._asdict() for event in sorted(it.history.events)]}
            for it in self.scenarios
        ]
        return {"passed": self.passed, "seed": self.seed, "scenarios": scenarios}

    def as_junit(self) -> bytes:
        cases = (Case(it.name, it.history.end, it.judgement.verdict == "pass", it.summary) for it in self.scenarios)
        return junit("mqdeploy.drill", cases)

    def as_html(self) -> bytes:
        charts = [_chart(outcome.history) for outcome in self.scenarios]
        return fill(
            "report.html", result=self, charts=charts, now=datetime.now(UTC), width=_WIDTH, height=_HEIGHT
        ).encode()


def _chart(history: History) -> dict[str, Any]:
    """Confirms per second as bars, and the events as marks, in the picture's own units."""
    end = max(history.end, 1)
    bucket = max(0.2, end / _MOST_BARS)
    counts = Counter(int(it.confirmed / bucket) for it in history.publishes if it.confirmed and it.confirmed < end)
    peak, scale = max(counts.values(), default=1), _WIDTH / end
    step = next(step for step in (1, 2, 5, 10, 30, 60, 300, 900, 3600, end) if end / step <= 16)
    return {
        "peak": round(peak / bucket),
        "bar": bucket * scale,
        "bars": [(index * bucket * scale, _HEIGHT * count / peak) for index, count in sorted(counts.items())],
        "ticks": [(second * scale, second) for second in range(0, int(end) + 1, int(step))],
        "marks": [(min(event.at, end) * scale, event) for event in sorted(history.events)],
    }
