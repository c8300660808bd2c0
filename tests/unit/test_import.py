"""Exports become specs that mean the same."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from deployer.broker.definitions import flatten
from deployer.errors import BadInput, Failure
from deployer.render.topology import wanted_definitions
from deployer.secrets.passwords import hashed
from deployer.spec.load import load_project
from deployer.spec.references import winners
from deployer.transfer.backup import read_backup
from deployer.transfer.importing import import_spec
from tests.lab import MQDEPLOY, ROOT, sh


def imported(folder, export, vhost=None):
    notes = import_spec(export, Path(folder, "cluster.yaml"), "demo", vhost)
    return load_project(Path(folder, "cluster.yaml")), " ".join(notes)


def test_mirror_policies_become_the_replication_setting(tmp_path):
    policy = {"vhost": "/", "pattern": ".*", "apply-to": "queues"}
    policies = [
        policy | {"name": "ha", "definition": {"ha-mode": "all"}},
        policy
        | {"name": "both", "priority": 1, "definition": {"ha-mode": "exactly", "ha-params": 2, "expires": 9, "odd": 1}},
    ]
    it, notes = imported(tmp_path, {"vhosts": [{"name": "/"}], "policies": policies})
    assert (it.spec.mirrored, it.replicas, it.spec.rabbitmq.version) == (True, 3, "3.13")
    assert {name: it.definition for name, it in it.spec.vhosts["/"].policies.items()} == {"both": {"expires": 9}}
    assert all(words in notes for words in ("mirror policies became", "Left out the policy ha", "Left out odd"))


def test_no_secret_lands_in_the_spec_and_the_known_guest_stays_out(tmp_path):
    users = [{"name": "guest", "password_hash": hashed("guest", b"1234")}, {"name": "../up", "password": "hunter2"}]
    shovel = {"src-uri": "amqp://", "src-queue": "a", "dest-uri": "amqp://u:hunter2@far", "dest-queue": "b"}
    parameters = [{"vhost": "/", "component": "shovel", "name": "s", "value": shovel}]
    it, notes = imported(tmp_path, {"users": users, "parameters": parameters})
    assert "hunter2" not in it.path.read_text() and "guest" in notes and list(it.spec.users) == ["../up"]
    file = it.spec.users["../up"].password.file
    assert (file.parent.name, file.read_text(), file.stat().st_mode & 0o077) == ("cluster-secrets", "hunter2\n", 0)
    assert it.spec.vhosts["/"].shovels["s"].destination.queue == "b"


def test_a_single_vhosts_export_and_tied_policies(tmp_path):
    policies = [{"name": name, "pattern": name, "definition": {"expires": 5}} for name in "ab"]
    it, notes = imported(tmp_path, {"queues": [{"name": "ab", "durable": True}], "policies": policies}, "shop")
    assert list(it.spec.vhosts["shop"].queues) == ["ab"] and "tied" in notes


def test_patterns_are_the_brokers_and_nothing_is_left_out_silently(tmp_path):
    policies = [
        {"name": "a", "pattern": r"^(?<app>\p{L})", "apply-to": "Queues", "definition": {"expires": 5}, "priority": 1},
        {"name": "b", "pattern": ".*", "definition": {"expires": 6}},
    ]
    queues = [{"name": "é", "type": "stream"}, {"name": "é", "arguments": {"small": 1e-7, "large": 1e22}}]
    it, notes = imported(tmp_path, {"policies": policies, "queues": queues, "exchange": [{"name": "x"}]})
    assert winners(it.spec.vhosts["/"].policies, "classic", "é") == ["a"]
    assert it.spec.vhosts["/"].queues["é"].arguments == {"small": 1e-7, "large": 1e22}
    assert "queue é in / is defined more than once" in notes and "Left out the section exchange" in notes
    with pytest.raises(BadInput, match="put it in quotes"):
        imported(tmp_path, {"users": [{"name": "u", "password": 1e3}]})


BROKEN = ["", "{", "[]", '{"a": 1}', '{"queues": [{}]}', '{"users": 5}', "[" * 100_000]
BROKEN += ['{"queues": [], "queues": []}', '{"queues": [{"name": "\\ud83d"}]}']
BROKEN += ['{"policies": [{"name": "p", "pattern": "*", "definition": {"expires": 1}}]}']
BROKEN += ['{"queues": [{"name": "q", "arguments": {"a": ' + "[" * 400 + "]" * 400 + "}}]}"]


@pytest.mark.parametrize("text", BROKEN, ids=lambda text: text[:40])
def test_what_is_no_export_is_refused_and_writes_nothing(tmp_path, text):
    (tmp_path / "defs.json").write_text(text)
    assert "definitions" in sh(MQDEPLOY, "import", "defs.json", cwd=tmp_path, code=2).stderr
    assert not (tmp_path / "cluster.yaml").exists()


VALUES = (
    st.text(max_size=6)
    | st.sampled_from(["0123", "1e3", "no", "True", "null", "1.5", "<<"])
    | st.integers(-(2**63), 2**63 - 1)
    | st.booleans()
)
NAMES = st.text(
    st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\n"), min_size=1, max_size=6
) | st.sampled_from(["0123", "null", "<<", "~", "\u201ca\u201d"])


@given(NAMES, st.dictionaries(NAMES, VALUES, max_size=3))
def test_any_name_and_header_survives_the_trip(name, headers):
    assume(name not in (".", ".."))
    binding = {"source": name, "destination": name, "routing_key": name, "arguments": headers}
    sections = {"queues": {"name": name}, "exchanges": {"name": name, "type": "headers"}, "bindings": binding}
    export = {section: [item | {"vhost": name}] for section, item in sections.items()}
    with tempfile.TemporaryDirectory() as folder:
        rendered = wanted_definitions(imported(folder, export)[0], {}, {})
    assert flatten(export).items() <= rendered.items()


def test_a_backup_of_format_1_still_opens_and_a_broken_one_is_named(tmp_path):
    state, export = read_backup(ROOT / "tests/data/backup-format-1.tar.gz")
    assert state.formed and state.passwords["admin"] and export["users"]
    (cut := tmp_path / "cut.tar.gz").write_bytes((ROOT / "tests/data/backup-format-1.tar.gz").read_bytes()[:300])
    with pytest.raises(BadInput, match="not a whole"):
        read_backup(cut)


def test_a_mirror_policy_goes_on_shielding_its_queues_and_a_new_overflow_is_noted(tmp_path):
    policies = [
        {"name": "keep", "pattern": "^orders", "priority": 9, "definition": {"ha-mode": "all"}},
        {"name": "cap", "pattern": ".*", "definition": {"max-length": 5}},
    ]
    it, notes = imported(tmp_path, {"policies": policies})
    assert winners(it.spec.vhosts["/"].policies, "classic", "orders") == ["keep"]
    assert "length limits of cap" in notes


@pytest.mark.parametrize(
    ("export", "words"),
    [
        ({"queues": [{"name": "a"}, {"durable": True}]}, r"queues\[1\] lacks the key 'name'"),
        ({"users": {"name": "a"}}, "users is not a list of objects"),
        ({"queues": [{"name": "a", "arguments": "x"}]}, r"queues\[0\] has the wrong shape"),
        ({"policies": [{"name": "p", "pattern": "", "apply-to": 5}]}, "the policy p in / has the wrong shape"),
    ],
)
def test_a_malformed_export_is_refused_with_the_place(tmp_path, export, words):
    with pytest.raises(BadInput, match=words):
        imported(tmp_path, export)


def test_a_policy_that_the_broker_skipped_for_a_queue_does_not_start_expiring_its_messages(tmp_path):
    policy = {"name": "p", "pattern": ".*", "definition": {"ha-mode": "all", "message-ttl": 5}}
    it, notes = imported(tmp_path, {"policies": [policy], "queues": [{"name": "ledger", "type": "quorum"}]})
    policies = it.spec.vhosts["/"].policies
    assert [winners(policies, kind, "ledger") for kind in ("quorum", "classic")] == [[], ["p-classic"]]
    assert "skipped it" in notes


def test_of_the_names_like_ours_queues_are_kept_and_the_rest_noted(tmp_path):
    policies = [{"name": f"mqdeploy-{it}", "definition": {"max-age": "1D"}} for it in ("stream", "stream-t:history")]
    it, notes = imported(tmp_path, {"policies": policies, "queues": [{"name": "mqdeploy-jobs"}]})
    assert list(it.spec.vhosts["/"].queues) == ["mqdeploy-jobs"]
    assert notes.count("which mqdeploy made") == 1 and "t:history" in notes


def test_a_spec_that_needs_a_hand_still_comes_with_its_notes(tmp_path):
    with pytest.raises(Failure, match=r"(?s)did you mean x-max-length.*Left out the section other"):
        imported(tmp_path, {"queues": [{"name": "q", "arguments": {"x-max-lenght": 1}}], "other": [1]})
