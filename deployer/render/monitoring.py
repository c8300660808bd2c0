"""Prometheus's scrape config and alert rules for a cluster."""

from deployer.broker.ports import METRICS
from deployer.render.layout import STATS_PORT, Layout
from deployer.secrets import tls
from deployer.templating import fill


def monitoring_files(layout: Layout) -> dict[str, bytes]:
    spec, state = layout.project.spec, layout.state
    values = {"layout": layout, "project": layout.project, "spec": spec, "metrics": METRICS, "stats": STATS_PORT}
    authority = tls.trusted_by_clients(spec.tls, state) if spec.tls else None
    files = {
        name: fill(f"monitoring/{name}", has_ca=bool(authority), **values) for name in ("prometheus.yml", "alerts.yml")
    }
    files |= {"stats-password": state.stats_password} | ({"ca.pem": authority} if authority else {})
    return {name: text.encode() for name, text in files.items()}
