"""Prometheus takes the rendered files, scrapes a live cluster, and raises the alarm."""

import json
import socket
import subprocess

from deployer.broker.management import Http
from deployer.errors import Failure
from tests.lab import MQDEPLOY, ROOT, eventually, sh


def test_a_killed_broker_fires_the_alerts(shared, mq_cluster, tmp_path):
    shared.cli("render", "--out", tmp_path)
    config = tmp_path / "monitoring/prometheus.yml"
    config.write_text(config.read_text().replace("10s", "1s"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def ask(path):
        try:
            return json.loads(Http("prometheus", ("127.0.0.1", port), ("", "")).fetch("GET", f"/api/v1/{path}"))["data"]
        except Failure:
            return {}

    def value(query):
        return [it["value"][1] for it in ask(f"query?query={query}").get("result", ())]

    def alerts(*states):
        return {it["labels"]["alertname"] for it in ask("alerts")["alerts"] if it["state"] in states} - {
            "RabbitMQDeadLetters"
        }

    options = [
        f"--config.file={config}",
        f"--storage.tsdb.path={tmp_path}/data",
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    with subprocess.Popen(["prometheus", *options], stderr=subprocess.DEVNULL) as prometheus:
        try:
            eventually(lambda: value("sum(up)") == ["11"] and not alerts("pending", "firing"))
            assert value("sum(haproxy_backend_active_servers{proxy='vip'})") == ["1"]
            for metric in ("rabbitmq_alarms_memory_used_watermark", "rabbitmq_alarms_free_disk_space_watermark"):
                assert value(metric) == ["0"] * 3
            assert value("rabbitmq_detailed_queue_messages{queue='jobs:worker:dead'}")
            with mq_cluster.kill_leader("jobs:worker"):
                eventually(lambda: alerts("firing") == {"RabbitMQNodeDown", "RabbitMQQuorumAtRisk"})
        finally:
            prometheus.terminate()


def test_the_files_for_hosts_with_tls_pass_promtool(tmp_path):
    sh(MQDEPLOY, "render", ROOT / "inventories/vagrant/cluster.yaml", "--out", tmp_path)
    assert "9 rules found" in sh("promtool", "check", "config", tmp_path / "monitoring/prometheus.yml").said
