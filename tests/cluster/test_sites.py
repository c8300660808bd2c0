"""Standby, federation and shovels, from the examples."""

import pika
import pytest
import yaml

from tests.lab import ONE_BROKER, ROOT, Lab, docker, eventually, labelled, merged


def example(path, **changes):
    spec = yaml.safe_load((ROOT / "inventories" / path).read_text())
    return merged({key: value for key, value in spec.items() if key != "name"}, changes)


@pytest.mark.long
def test_standby_sends_all_to_one_broker_and_never_fails_back(tmp_path):
    def active(address):
        parameters = lab.parameters()
        parameters.host, parameters.port, nodes = address, 5672, set()
        for _ in range(3):
            with pika.BlockingConnection(parameters) as connection:
                queue = connection.channel().queue_declare("", exclusive=True).method.queue
                nodes.add(lab.queue(queue)["node"])
        return nodes

    with Lab(tmp_path, **example("standby/cluster.yaml")) as lab:
        status = lab.json("up")
        addresses = [status["vip"]["address"], *(it["address"] for it in status["balancers"])]
        [first] = active(addresses[0])
        docker("kill", first.removeprefix("rabbit@"))
        eventually(lambda: all(len(it["backends"]) == 2 for it in lab.json("status", code=1)["balancers"]))
        [second] = active(addresses[0])
        lab.up()
        assert first != second and [active(address) for address in addresses] == [{second}] * 3
        assert lab.json("drill", "--scenario", "kill-haproxy", "--scenario", "isolate-leader")["passed"]
        assert len(set.union(*map(active, addresses))) == 1


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sites")
    east, west = (Lab(folder / name, **ONE_BROKER, tls="auto") for name in ("east", "west"))
    for lab, name, other in ((east, "east", west), (west, "west", east)):
        text = yaml.safe_dump(example(f"federation/{name}.yaml")["vhosts"])
        lab.write(vhosts=yaml.safe_load(text.replace(f"{other.folder.name}.yaml", str(other.path))))
    with east, west:
        assert "wait for it" in east.up().stderr
        west.up()
        east.up()
        yield east, west


def test_federated_exchanges_reach_both_sites_once(sites):
    east, west = sites
    for lab in sites:
        assert [link["state"] for link in lab.json("status")["links"]] == ["running"]
        lab.cli("plan", "--check", "--prune")
    for number, lab in enumerate(sites):
        with lab.channel("shop") as channel:
            channel.basic_publish("events", "order.new", b"%d" % number)
    for lab in sites:
        got = []
        eventually(lambda lab=lab, got=got: got.extend(lab.take("orders", "shop")) or sorted(got) == [0, 1])
    queues = west.management().get("queues/shop", disable_stats="true")
    assert {queue["type"] for queue in queues if queue["name"].startswith("federation:")} == {"quorum"}
    [rights] = west.management().get("users/{}/permissions", f"mqdeploy-link-{east.name}")
    assert "orders" not in str(rights) and ".*" not in (rights["configure"], rights["write"], rights["read"])
    assert "a message went across" in east.cli("smoke").stdout


def test_what_was_confirmed_while_the_sites_were_apart_arrives(sites):
    [it] = sites[0].json("drill", "--scenario", "cut-link")["scenarios"]
    assert (it["verdict"], it["lost"]) == ("pass", 0) and it["consumer_gap_s"] > 10 > it["publisher_gap_s"]


def test_a_shovel_and_a_federated_queue_join_live(sites):
    east, west = sites
    before, shop = east.started(), east.spec["vhosts"]["shop"]
    moving = example("shovel/edge.yaml")["vhosts"]["shop"]
    moving["shovels"]["to-core"]["to"]["cluster"] = str(west.path)
    upstream = {"west": shop["federation"]["west"] | {"queues": ["orders"]}}
    said = east.up(vhosts={"shop": merged(shop, moving | {"federation": upstream})}).said
    assert east.started() == before and "amqps://mqdeploy" not in said
    west.take("orders", "shop")
    with east.channel("shop") as channel:
        channel.basic_publish("", "outbox", b"7", mandatory=True)
    with east.channel("shop") as channel:  # shovelled to the west, and drawn back by this consumer
        assert next(channel.consume("orders", auto_ack=True, inactivity_timeout=30))[2] == b"7"
    assert {"shovel to-core", "federation west"} <= {it["name"] for it in east.json("smoke")["checks"]}
    docker("stop", *labelled(west.name))
    eventually(lambda: not any(link["running"] for link in east.json("status")["links"]))
    assert east.json("up")["healthy"]
