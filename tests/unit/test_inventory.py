"""Native and Ansible inventories, and users' own certificates."""

from datetime import timedelta

import pytest

from deployer.errors import BadInput
from deployer.secrets import certificates
from deployer.secrets.state import State
from deployer.spec.model import Tls
from tests.unit.support import project

INI = """
[east]
mq[1:2] ansible_user=ops
[west]
mq3 ansible_host=10.0.0.3 ansible_port=2222 cluster_address=10.1.0.3
[brokers:children]
east
west
[haproxy]
mq1
lb ansible_ssh_common_args='-o ProxyJump=me@gate'
"""


def load(folder, text, name="hosts.yaml", spec=""):
    (folder / name).write_text(text)
    return project(f"name: a\n{spec or f'inventory: {name}'}", folder)


def test_host_settings_go_over_the_inventorys_and_tls_is_on(tmp_path):
    it = load(tmp_path, "ssh: {user: ops, port: 2200}\nhosts:\n  b:\n  a: {ssh: {port: 22}}\n  c: {ssh: alias}\n")
    logins = [it.inventory.login(name) for name in it.broker_hosts]
    assert [(login.host, login.port, login.user) for login in logins] == [
        ("a", 22, "ops"),
        ("b", 2200, "ops"),
        ("alias", 2200, "ops"),
    ]
    assert it.spec.tls and it.host_failures_tolerated == 1


@pytest.mark.parametrize(
    ("hosts", "words"),
    [
        ("a: {address: 10.0.0.1}\n  b: {address: 10.0.0.1}\n  c:", "hosts.yaml:3: hosts.b.address: the same as a's"),
        ("a: {ssh: x}\n  b: {ssh: x}\n  c:", "both would fail together"),
        ("a:\n  b:", "accept: \\[no-redundancy\\]"),
        ("a: {roles: [rabbitmq, balancer]}\n  b:\n  c:", "tolerates 0 host failures"),
        ("a: {address: 10.0.1}", "not an IPv4 address"),
        ("a:" + "".join(f"\n  b{n}: {{roles: balancer}}" for n in range(16)), "at most 15"),
        ("a: {adress: x}", "did you mean address"),
        ("a: {ssh: -oProxyCommand=x}", "start with a dash"),
    ],
)
def test_bad_inventories(tmp_path, hosts, words):
    with pytest.raises(BadInput, match=words):
        load(tmp_path, f"hosts:\n  {hosts}\n")


@pytest.mark.parametrize("path", ["ansible/hosts.ini", "ansible"])
def test_an_ansible_inventory_with_ranges_children_and_own_group_names(tmp_path, path):
    (tmp_path / "ansible").mkdir()
    name = "ansible/hosts.ini" if path.endswith("ini") else "ansible/hosts"
    it = load(tmp_path, INI, name, f"inventory: {{path: {path}, rabbitmq: brokers}}")
    assert (it.broker_hosts, it.balancer_hosts) == (["mq1", "mq2", "mq3"], ["lb", "mq1"])
    login = it.inventory.login("mq3")
    assert (login.host, login.port, it.inventory.hosts["mq3"].address) == ("10.0.0.3", 2222, "10.1.0.3")
    assert (it.inventory.login("mq1").user, it.inventory.login("lb").jump) == ("ops", "me@gate")


def test_an_ansible_yaml_inventory_and_a_missing_group(tmp_path):
    assert load(tmp_path, "all:\n  children:\n    rabbitmq:\n      hosts:\n        mq[1:3]:\n").nodes == 3
    with pytest.raises(BadInput, match="name one of"):
        load(tmp_path, INI, "hosts.ini")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("c ansible_port=ssh", "hosts.ini: c: ansible_port: must be a whole number"),
        ("c cluster_address=10.0.1", "hosts.ini: c: cluster_address: not an IPv4 address"),
        ("c ansible_host=a", "hosts.ini: c: ansible_host: the same as a's"),
    ],
)
def test_an_error_in_an_ansible_inventory_names_the_host_and_the_variable(tmp_path, line, words):
    with pytest.raises(BadInput, match=words):
        load(tmp_path, f"[rabbitmq]\na\nb\n{line}\n", "hosts.ini")


def test_a_native_inventory_has_a_place_for_anchors(tmp_path):
    text = "x-both: &both {roles: [rabbitmq, balancer]}\nhosts: {a: *both, b: *both, c: *both}"
    assert load(tmp_path, text).balancer_hosts == ["a", "b", "c"]


def test_an_ini_file_saved_on_windows_keeps_the_variables_beside_it(tmp_path):
    (tmp_path / "group_vars").mkdir()
    (tmp_path / "group_vars/all.yml").write_text("ansible_user: ops")
    assert load(tmp_path, "\ufeff[rabbitmq]\r\nmq[1:3]\r\n", "hosts.ini").inventory.login("mq3").user == "ops"


def test_ansibles_tags_empty_variables_and_quoted_ssh_arguments(tmp_path):
    text = """
rabbitmq:
  hosts:
    mq[1:3]:
  vars:
    motd: !unsafe "{{ hello"
    ansible_user:
    ansible_ssh_common_args: -C -o proxyjump=gate-FRA -oUserKnownHostsFile="/my hosts"
"""
    login = load(tmp_path, text).inventory.login("mq1")
    assert (login.user, login.jump, login.config, str(login.known_hosts)) == (None, "gate-FRA", None, "/my hosts")


def issue(folder, names):
    state = State()
    certificates.ensure_certificates("theirs", state, {"server": names})
    folder.mkdir()
    pair = state.certificates["server"]
    for name, text in {"cert": pair.cert, "key": pair.key, "ca": state.authorities[0].cert}.items():
        (folder / name).write_text(text)
    return {name: folder / name for name in ("cert", "key", "ca")}


def test_own_certificates_are_checked(tmp_path, monkeypatch):
    good, other = issue(tmp_path / "good", ["*.shop.example", "10.0.0.9"]), issue(tmp_path / "other", ["x"])
    assert certificates.own_certificate(Tls(**good), ["mq.shop.example", "10.0.0.9"]).expires
    monkeypatch.setattr(certificates, "_LEAF_LIFE", timedelta(hours=1))
    cases = {
        "does not match": good | {"key": other["key"]},
        "did not sign": good | {"ca": other["ca"]},
        "not valid for the name 10.0.0.9": other,
        "expired on": issue(tmp_path / "old", ["10.0.0.9"]),
        "not a PEM certificate": good | {"cert": good["key"]},
    }
    for words, files in cases.items():
        with pytest.raises(BadInput, match=words):
            certificates.own_certificate(Tls(**files), ["10.0.0.9"])
