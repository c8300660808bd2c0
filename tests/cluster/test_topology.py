"""Users, vhosts, queues and policies converge without a restart, and nothing goes without consent."""

import json
import tarfile

import pika
import pytest

from deployer.broker.definitions import flatten
from deployer.secrets.passwords import hashed
from tests.lab import MQDEPLOY, ONE_BROKER, ROOT, Lab, docker, publish, sh

HOSTILE = ["#$%@:/ \"q' -x", "-dash", "0123", "no", "pässwörd ☃", "${HOME}$(id)`id`"]
NAMES = ["/app", "app", "a b#c%2F+d?e", "kø ☃", "<b>&\x1b[31m"]


@pytest.fixture
def lab(solo):
    before = solo.started()
    yield solo
    solo.up("--prune", "--allow", "delete-queue", vhosts={}, users={})
    assert solo.started() == before


def everything(lab):
    (lab.folder / "pw.txt").write_bytes(b"\xef\xbb\xbffrom-a-file\r\n")
    lab.env = {"APP_PASSWORD": "from-the-environment"}
    shop = {
        "description": "the shop",
        "limits": {"max-queues": 100},
        "exchanges": {
            "pay": {"type": "topic"},
            "audit": {"type": "fanout", "internal": True, "bindings": [{"exchange": "pay", "key": "#"}]},
            "spread": {"type": "x-consistent-hash"},
            "match": {"type": "headers"},
        },
        "queues": {
            "card": {"arguments": {"x-max-length": "1000"}, "bindings": [{"exchange": "pay", "key": "card.*"}]},
            "card-old": {
                "type": "classic",
                "bindings": [{"exchange": "match", "arguments": {"x-match": "any", "n": 1}}],
            },
            "card-log": {"type": "stream", "bindings": [{"exchange": "audit"}]},
            "latest": {"arguments": {"x-max-length": 1, "x-overflow": "drop-head"}},
        },
        "policies": {"expire": {"pattern": "^card", "definition": {"message-ttl": 60000, "max-age": "1D"}}},
        "operator_policies": {"cap": {"pattern": ".*", "definition": {"max-length": 5000}}},
    }
    users = {
        "generated": {"permissions": {"shop": "all"}, "limits": {"max-channels": 50}},
        "env": {"password": {"env": "APP_PASSWORD"}, "tags": ["monitoring"]},
        "file": {"password": {"file": "pw.txt"}, "permissions": {"shop": {"read": "^card"}}},
        "hash": {
            "password": {"hash": hashed("secret", b"salt")},
            "topic_permissions": {"shop": {"pay": {"write": "^card"}}},
        },
    }
    lab.up(vhosts={"shop": shop}, users=users)


def test_every_kind_of_object_converges_and_then_does_not_drift(lab):
    everything(lab)
    assert lab.json("plan", "--check") == {
        "changes": False,
        "steps": [],
        "refusals": [],
        "notices": [],
        "unmanaged": [],
    }
    assert lab.login("file").password == "from-a-file"
    smoke = lab.json("smoke")
    assert {"login env", "login file", "login generated"} <= {it["name"] for it in smoke["checks"]}
    assert "login hash" in smoke["skipped"][0]
    effective = {
        name: lab.queue(name, "shop")["effective_policy_definition"]
        for name in ("card", "card-old", "card-log", "latest")
    }
    assert effective["card"].items() >= {"message-ttl": 60000, "delivery-limit": -1, "max-length": 5000}.items()
    assert effective["card-old"].items() >= {"message-ttl": 60000, "overflow": "reject-publish"}.items()
    assert effective["card-log"]["max-age"] == "1D" and effective["latest"]["overflow"] == "drop-head"


def test_drift_is_found_and_mended_and_a_new_salt_is_none(lab):
    lab.up(users={"app": {"password": "same", "limits": {"max-channels": 5}}}, vhosts={"v": {"queues": {"q": None}}})
    lab.cli("ctl", "change_password", "app", "same")
    lab.cli("plan", "--check")
    client = lab.management()
    client.delete("queues/v/q")
    client.call("PUT", "users/app", body={"password": "other", "tags": "administrator"})
    said = lab.cli("plan", "--check", code=3).stdout
    assert "create queue q in v" in said and "password: changed" in said and "same" not in said
    lab.up(users={"app": {"password": "same"}})
    assert client.get("users/app")["tags"] == [] and not client.get("users/app")["limits"]


def test_any_name_and_password_stays_text(lab):
    vhosts = {
        name: {"exchanges": {name: None}, "queues": {name: {"bindings": [{"exchange": name, "key": name}]}}}
        for name in NAMES
    }
    users = {
        f"u {number}": {"password": text, "permissions": {NAMES[number % 5]: "all"}}
        for number, text in enumerate(HOSTILE)
    }
    said = lab.write(vhosts=vhosts, users=users).cli("plan").said + lab.up().said
    assert "\x1b" not in said and not any(text in said for text in HOSTILE if len(text) > 4)
    lab.cli("plan", "--check")
    for number, name in enumerate(NAMES):
        with lab.channel(user=f"u {number}") as channel:
            channel.basic_publish(name, name, b"%d" % number, mandatory=True)
        assert lab.take(name, name) == [number]
    assert lab.json("smoke")["passed"]
    lab.up("--prune", vhosts={name: vhosts[name] for name in NAMES[1:]}, users={})
    assert sorted(it["name"] for it in lab.management().get("vhosts")) == sorted(["/", *NAMES[1:]])


def test_a_changed_argument_is_refused_and_a_replacement_restores_bindings(lab):
    def spec(ttl):
        return {
            "/": {
                "queues": {
                    "q": {"arguments": {"x-message-ttl": ttl}, "bindings": [{"exchange": "amq.topic", "key": "a"}]}
                }
            }
        }

    lab.up(vhosts=spec(60000))
    with lab.channel() as channel:
        channel.queue_bind("q", "amq.direct", "by-an-application")
        publish(channel, "q", 7)
    said = lab.up(code=1, vhosts=spec(90000)).stderr
    assert "x-message-ttl: 60000 -> 90000" in said and "7 messages" in said and "policy" in said
    lab.up("--allow", "delete-queue")
    assert {it["routing_key"] for it in lab.management().get("queues/%2F/q/bindings")} == {
        "q",
        "a",
        "by-an-application",
    }
    assert lab.queue("q")["arguments"]["x-message-ttl"] == 90000


def test_what_the_spec_does_not_mention_stays_until_pruned(lab):
    client = lab.management()
    client.call("PUT", "users/theirs", body={"password": "p", "tags": ""})
    client.call("PUT", "permissions/%2F/theirs", body={"configure": "", "write": "", "read": ".*"})
    lab.fill("empty", 0)
    lab.fill("in-hand", 1)
    assert "user theirs" in lab.up(vhosts={"other": None}).stderr
    assert len(lab.json("plan", "--check")["unmanaged"]) == 4
    with lab.channel() as channel:
        channel.basic_get("in-hand")  # neither ready nor yet in the statistics
        consents = {step["target"]: step["consent"] for step in lab.json("plan", "--prune")["steps"]}
        assert (consents["queue in-hand in /"], consents["queue empty in /"]) == ("delete-queue", None)
        lab.cli("up", "--prune", code=1)
    assert client.get("users/theirs/permissions") and lab.take("in-hand") == [0]
    lab.up("--prune")
    assert client.get("queues") == [] and "theirs" not in json.dumps(client.get("users"))


def test_a_hand_made_policy_that_switches_the_defaults_off_is_unhealthy(lab):
    lab.fill("q", 0)
    lab.management().call("PUT", "policies/%2F/mine", body={"pattern": "q", "definition": {"message-ttl": 5}})
    assert "the policy mine wins" in " ".join(lab.json("status", code=1)["problems"])


def test_policies_that_tie_on_an_applications_queue_are_refused(lab):
    lab.fill("ab", 0)
    policies = {name: {"pattern": name, "definition": {"max-length": 9}} for name in "ab"}
    assert "a and b tie for ab in /" in lab.up(code=1, vhosts={"/": {"policies": policies}}).stderr


def test_a_changed_filter_takes_its_old_binding_away(lab):
    for region in ("eu", "us"):
        lab.up(vhosts={"/": {"topics": {"t": {"subscriptions": {"s": {"filter": {"region": region}}}}}}})
    bindings = lab.management().get("bindings/%2F/e/t/q/{}", "t:s")
    assert [it["arguments"]["region"] for it in bindings] == ["us"]


def test_a_plugin_that_does_not_exist_leaves_the_broker_as_it_was(lab):
    assert "rabbitmq_nonesuch" in lab.up(code=1, rabbitmq={"plugins": ["rabbitmq_nonesuch"]}).stderr
    assert "nonesuch" not in docker("exec", lab.container("rabbit-1"), "cat", "/mqdeploy/enabled_plugins")
    assert lab.write(rabbitmq={"plugins": ["rabbitmq_stomp"]}).json("up")["urls"]["stomp"]
    lab.write(rabbitmq={"plugins": []})


def test_an_api_that_hangs_is_named_and_its_broker_is_not_restarted(lab):
    listener = "[sys:%s(Pid) || {_, Pid} <- ranch_server:get_connections_sups({acceptor, {0,0,0,0}, 15672})]."
    before = lab.started()
    assert "ok" in lab.cli("ctl", "eval", (listener % "suspend")).stdout
    assert "no answer to GET" in lab.cli("up", code=1).stderr
    lab.cli("ctl", "eval", listener % "resume")
    assert lab.json("up")["healthy"] and lab.started() == before


def test_import_up_and_export_give_equal_definitions(lab, tmp_path):
    source = ROOT / "tests/data/definitions.json"
    sh(MQDEPLOY, "import", path := tmp_path / "cluster.yaml", source, "--name", lab.name)
    original = flatten(json.loads(source.read_text()))
    assert not any(
        body["password_hash"] in path.read_text() for key, body in original.items() if body.get("password_hash")
    )
    path.write_text(path.read_text().replace("rabbitmq:\n", "balancer: {count: 0}\nrabbitmq:\n  nodes: 1\n"))
    sh(MQDEPLOY, "up", path)
    exported = flatten(lab.management().get("definitions"))
    for key, body in original.items():
        if key.kind == "policy":
            assert exported[key]["definition"].items() >= body["definition"].items()
        elif key.kind not in ("vhost", "operator_policy"):
            assert exported[key] == body
    parameters = lab.parameters("legacy")
    parameters.credentials = pika.PlainCredentials("billing", "old-password")
    pika.BlockingConnection(parameters).close()

    login = lab.login()
    url = login.management_url.replace("://", f"://{login.username}:{login.password}@")
    sh(MQDEPLOY, "import", again := tmp_path / "live" / "cluster.yaml", url, "--name", lab.name)
    assert "invoices" in again.read_text() and "mqdeploy" not in again.read_text()


def test_a_backup_restores_into_an_empty_cluster(lab, tmp_path):
    everything(lab)
    lab.fill("by-an-application", 3, "shop")
    archive = tmp_path / "backup.tar.gz"
    assert "Messages are not in" in lab.cli("backup", archive).stderr
    assert archive.stat().st_mode & 0o077 == 0
    with tarfile.open(archive) as tar:
        assert json.load(tar.extractfile("manifest.json"))["format"] == 1
    with Lab(tmp_path / "new", **ONE_BROKER) as new:
        new.write(rabbitmq={"plugins": ["rabbitmq_consistent_hash_exchange"]}).cli("restore", archive)
        assert new.login().password == lab.login().password
        ours, theirs = (flatten(it.management().get("definitions")) for it in (lab, new))
        assert {k: v for k, v in ours.items() if k.kind != "user"} == {
            k: v for k, v in theirs.items() if k.kind != "user"
        }
        new.fill("stranger", 0)
        assert "not empty" in new.cli("restore", archive, code=1).stderr
