"""Specs as people write them give the clean file's result, or say what is wrong and where."""

import json
import resource
import sys
from datetime import date

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from deployer.errors import BadInput
from deployer.spec.load import load_project
from deployer.spec.rules import notices
from deployer.spec.schema import json_schema
from tests.lab import MQDEPLOY, ROOT, sh
from tests.unit.support import project


def errors(text):
    with pytest.raises(BadInput) as caught:
        project(text)
    return str(caught.value).splitlines()


def test_a_name_alone_is_a_whole_spec():
    it = project("name: demo")
    assert (it.nodes, len(it.balancer_hosts), it.has_vip, it.replicas, it.spec.tls) == (3, 2, True, 3, None)


def test_all_errors_come_at_once_with_line_key_and_remedy():
    assert errors(
        "name: demo\nrabitmq: {}\nreplication:\n  mode: mirror\nbalancer:\n  cuont: 2\n  router_id: 300\nfailover: quick\n"
    ) == [
        "cluster.yaml:2: rabitmq: unknown key; did you mean rabbitmq?",
        'cluster.yaml:4: replication.mode: RabbitMQ 4.0 removed mirroring, so on 4.2 each queue would have one copy; use mode: quorum, or version: "3.13".',
        "cluster.yaml:6: balancer.cuont: unknown key; did you mean count?",
        "cluster.yaml:7: balancer.router_id: is too large; the limit is 255.",
        "cluster.yaml:8: failover: is not one of the choices; use 'fast' or 'relaxed'.",
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "name: is missing"),
        ("- a", "must be a mapping"),
        ("name: Demo!", "lower-case"),
        ("name: a\nname: b", ":2: name: also set on line 1"),
        ("name: a\nrabbitmq:\n\tnodes: 3", "not tabs"),
        ("name: a\n---\nname: b", "second YAML document"),
        ("name: a\nrabbitmq: {version: 4.10}", "not a supported version"),
        ("name: a\nrabbitmq: {memory: 2}", "with the unit"),
        ("name: a\nrabbitmq: {config: {listeners.tcp.default: 1}}", "mqdeploy sets this itself"),
        ('name: a\nrabbitmq: {config: {log.dir: "a\\nloopback_users = none"}}', "can't hold this as text"),
        ("name: a\nrabbitmq: {config: {heartbeat: 9999999}}", "0 to 65535"),
        ("name: a\nrabbitmq: {version: '3.13', nodes: 2}\nreplication: {mode: mirror}", "accept: [no-redundancy]"),
        ("name: a\nreplication: {replicas: 5}", "more than the 3 brokers"),
        ("name: a\nbalancer: {vip: 10.1.1.0/24}", "not a host address"),
        ("name: a\nusers: {u: {password: !x y}}", "quote a value"),
        ("name: é\nusers:\n  u:\n    password: #Xy7", "put the password in quotes"),
        ("name: a\nusers:\n  u:\n    password:\t#Xy7", "put the password in quotes"),
        ("name: a\nusers:\n  u:\n    password: ${APP}", "write {env: NAME}"),
        ("name: a\nusers: {u: {password: \u201cabc\u201d}}", ":2: a curly quote"),
        ("name: a\nvhosts:\n  \xa0\xa0shop:", "non-breaking space"),
        ("name: a\nusers: {u: {tags: admin}}", "did you mean administrator?"),
        ("name: é\n\n# \x07", ":3: holds a control character"),
        ("name: a\nrabbitmq: {config: {log: {level: debug}}}", "join the keys with dots"),
        *[
            (
                f"name: a\nvhosts:\n v:\n  queues:\n   q:\n    bindings:\n    - exchange: amq.topic\n      key: {key}",
                ":8: key: a # starts a comment",
            )
            for key in ("#", "#\r\n", "#.error")
        ],
        *[
            (f"name: a\nvhosts: {{v: {{queues: {{q: {{arguments: {{{argument}}}}}}}}}}}", words)
            for argument, words in {
                "x-max-lenght: 5": "did you mean x-max-length?",
                "message-ttl: 5": "did you mean x-message-ttl?",
                "x-message-ttl: -5": "whole number",
                "x-overflow: reject_publish": "use drop-head, reject-publish",
                "x-dead-letter-routing-key: [a]": "takes one name",
            }.items()
        ],
        ("name: a\nvhosts: {v: {topics: {t: {subscriptions: {s: {at_most_once: }}}}}}", "true or false"),
        ("name: a\nvhosts: {v: {topics: {t: {retention: 6M}}}}", "months or minutes"),
        ("name: a\nvhosts: {v: {queues: {q: {arguments: {x-single-active-consumer: ture}}}}}", "true or false"),
        ("name: a\nusers: {u: {password: &x}}", "quote a value"),
        ("name: a\nusers: {u: {tags: [adminstrator]}}", "did you mean administrator?"),
        (
            "name: a\nusers:\n  u:\n    permissions: {shopp: all}\nvhosts: {shop: }",
            ":4: users.u.permissions.shopp: no such vhost; did you mean shop?",
        ),
        (
            "name: a\nvhosts:\n  v:\n    queues:\n      q:\n        bindings:\n        - exchange: x",
            ":7: vhosts.v.queues.q.bindings[0].exchange: no such exchange",
        ),
        ("name: a\nvhosts: {v: {queues: {q: {bindngs: []}}}}", "did you mean bindings?"),
        ("name: a\nvhosts: {v: {queues: {q: {arguments: {x-message-ttl: 5s}}}}}", "whole number"),
        ("name: a\nvhosts: {v: {queues: {q: {arguments: {x-max-priority: 5}}}}}", "use type: classic"),
        ("name: a\nvhosts: {v: {policies: {p: {pattern: '*', definition: {max-length: 1}}}}}", "write .*"),
        ("name: a\nvhosts: {v: {policies: {p: {pattern: a, definition: {ha-mode: all}}}}}", "use the replication key"),
        (
            "name: a\nvhosts: {v: {policies: {p: {pattern: a, definition: {mesage-ttl: 1}}}}}",
            "did you mean message-ttl?",
        ),
        (
            "name: a\nvhosts: {v: {queues: {ab: }, policies: {p: {pattern: a, definition: &d {expires: 1}}, q: {pattern: b, definition: *d}}}}",
            "p and q tie",
        ),
        ("name: a\nvhosts: {v: {topics: {t: {subscriptions: {s: {retry: {}, ordered: {}}}}}}}", "contradict"),
        (
            "name: a\nvhosts: {v: {shovels: {s: {from: {queue: q}, to: {uri: 'amqp://x', queue: q}}}}}",
            "q is not declared",
        ),
        (
            "name: a\nvhosts: {v: {topics: {t: {subscriptions: {bills: }}}, federation: {w: {uri: 'amqp://x', queues: 't:bils'}}}}",
            "did you mean t:bills?",
        ),
        ("name: a\nvhosts: {v: {queues: {q: {arguments: {x-overflow: reject-publish-dlx}}}}}", "drop its oldest"),
        ("name: a\nvhosts: {v: {exchanges: {e: {external: true, bindings: {exchange: amq.topic}}}}}", "left alone"),
    ],
)
def test_bad_input_names_its_cause(text, words):
    assert words in "\n".join(errors(text))


def test_no_error_quotes_a_password():
    for text in (
        "users: {u: {password: [hunter2]}}",
        "users: {u: {password: 'hunter2}}",
        "users: {u: {password: hunter2: x}}",
        "users: {u: {password:hunter2}}",
        "users: {u: {password: x,hunter2}}",
        "users: {u: {password: {hunter2}}}",
        "vhosts: {v: {federation: {w: {uri: amqp://u:x,hunter2@far}}}}",
        "vhosts: {v: {federation: {w: {uri:amqp://u:hunter2@far}}}}",
    ):
        assert "hunter2" not in "".join(errors(f"name: a\n{text}"))


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("rabbitmq: {version: 4.2, nodes: '3'}", "rabbitmq: {version: '4.2', nodes: 3}"),
        *[(f"rabbitmq: {{memory: {text}}}", "") for text in ("2g", "2GB", "2 GiB", "2048m", "2147483648")],
        *[(f"tls: {word}", "") for word in ("off", "no", "false", "Off", "'off'")],
        ("replication: {mode: Quorum}", ""),
        (
            "vhosts: {v: {topics: {t: {subscriptions: {s: {ordered: }}}}}}",
            "vhosts: {v: {topics: {t: {subscriptions: {s: {ordered: {shards: 1}}}}}}}",
        ),
        (
            "vhosts: {v: {queues: {q: {arguments: {x-dead-letter-routing-key: 1.10}}}}}",
            "vhosts: {v: {queues: {q: {arguments: {x-dead-letter-routing-key: '1.10'}}}}}",
        ),
        ("rabbitmq:\nbalancer:\nusers:\nvhosts:\naccept:", ""),
        ("users: []\nvhosts: []", ""),
        ("tls: {client_certificates: off}", "tls: auto"),
        ("users:\n  u:\n    password: |\n      abc\n", "users: {u: {password: abc}}"),
        ("users:\n  u:\n    password: # generated", "users: {u: }"),
        (
            "vhosts: {v: {topics: {t: {subscriptions: {s: {ordered: true, retry: off}}}}}}",
            "vhosts: {v: {topics: {t: {subscriptions: {s: {ordered: {}}}}}}}",
        ),
        (
            "vhosts: {v: {queues: {q: {bindings: {exchange: amq.topic}, arguments: {x-max-length-bytes: 2k, x-overflow: Drop-Head, x-cache-ttl: 1}}}}}",
            "vhosts: {v: {queues: {q: {bindings: [{exchange: amq.topic}], arguments: {x-max-length-bytes: 2048, x-overflow: drop-head, x-cache-ttl: 1}}}}}",
        ),
        ("accept: no-redundancy", "accept: [no-redundancy]"),
        (
            "x-a: &a {type: classic}\nvhosts: {v: {queues: {q: {<<: *a, durable: no}}}}",
            "vhosts: {v: {queues: {q: {type: classic, durable: false}}}}",
        ),
        (
            "vhosts: {v: {queues: {q: {arguments: {x-max-length: '5'}}}}}",
            "vhosts: {v: {queues: {q: {arguments: {x-max-length: 5}}}}}",
        ),
    ],
)
def test_ordinary_spellings_mean_the_same(typed, clean):
    assert project(f"name: a\n{typed}").spec.model_dump() == project(f"name: a\n{clean}").spec.model_dump()


@pytest.mark.parametrize("text", ["0123", "1e3", "no", "1.50", "0x1F", "2024-01-01", "true", "12:30"])
def test_a_password_is_the_text_that_was_typed(text):
    assert project(f"name: a\nusers:\n  u:\n    password: {text}").spec.users["u"].password.value == text


def test_a_file_saved_on_windows(tmp_path):
    (path := tmp_path / "my späce.yaml").write_bytes("\ufeff---\r\nname: a\r\nvhosts:\r\n  kø:\r\n...\r\n".encode())
    assert list(load_project(path).spec.vhosts) == ["kø"]
    path.write_text("name: a", encoding="utf-16")
    with pytest.raises(BadInput, match="save the file as UTF-8"):
        load_project(path)


@pytest.mark.parametrize(("nodes", "tolerated"), [(1, 0), (2, 0), (3, 1), (4, 1), (5, 2), (7, 2)])
def test_tolerance(nodes, tolerated):
    it = project({"name": "a", "rabbitmq": {"nodes": nodes}})
    assert (it.broker_failures_tolerated, it.host_failures_tolerated) == (tolerated, 0)


def test_notices_name_the_end_of_support_and_the_weaker_guarantee():
    it = project("name: a\nrabbitmq: {version: '3.13'}\nreplication: {mode: mirror}")
    assert "weaker guarantee" in " ".join(it.notices)
    assert ["out of community support" in " ".join(notices(it, date(year, 1, 1))) for year in (2024, 2025)] == [
        False,
        True,
    ]


BOMBS = {
    "values, aliases included": "x-0: &a0 [x]\n"
    + "".join(f"x-{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)),
    "nested deeper": "x-a: " + "[" * 100 + "]" * 100,
    "nest": "x-a: " + "[" * 100_000,
    "levels; flatten": "x-0: &a0 [x]\n" + "".join(f"x-{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(900)),
    "larger than the limit": "#" * (33 << 20),
    "the limit is 15": "rabbitmq: {nodes: 100000000}",
}


@pytest.mark.parametrize("words", BOMBS)
def test_past_a_limit_the_refusal_is_quick_and_small(tmp_path, words):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (400 << 20, 400 << 20))
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    (tmp_path / "cluster.yaml").write_text(f"name: a\n{BOMBS[words]}")
    assert words in sh(MQDEPLOY, "validate", cwd=tmp_path, code=2, preexec_fn=cap).stderr


KEYS = st.sampled_from(
    [
        "name",
        "rabbitmq",
        "balancer",
        "users",
        "vhosts",
        "queues",
        "topics",
        "subscriptions",
        "policies",
        "tls",
        "cert",
        "password",
        "shovels",
        "from",
        "to",
        "filter",
        "definition",
        "pattern",
        "bindings",
        "exchange",
        "arguments",
        "version",
        "memory",
        "vip",
        "config",
        "nodes",
        "retry",
        "q",
    ]
)
JUNK = st.recursive(
    st.none() | st.integers() | st.booleans() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=4),
)


@given(st.dictionaries(KEYS, JUNK, max_size=4), st.dictionaries(KEYS, JUNK, max_size=3))
def test_junk_is_accepted_or_refused_and_never_a_traceback(top, vhost):
    try:
        assert project({"name": "a", "vhosts": {"v": vhost}} | top).name
    except BadInput as error:
        assert str(error).startswith("cluster.yaml")


@pytest.mark.parametrize(
    "path", sorted((ROOT / "inventories").glob("*/*.yaml")), ids=lambda it: f"{it.parent.name}/{it.stem}"
)
def test_the_examples_are_valid_and_fit_the_schema(path):
    is_inventory = path.name == "hosts.yaml"
    jsonschema.validate(yaml.safe_load(path.read_text()), json_schema(is_inventory))
    assert is_inventory or load_project(path).name


def test_the_schema_rejects_an_unknown_key():
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"name": "a", "rabbitmq": {"node": 3}}, json.loads(sh(MQDEPLOY, "schema").stdout))


def test_init_writes_a_valid_spec_and_never_overwrites(tmp_path):
    (folder := tmp_path / "My Shop").mkdir()
    sh(MQDEPLOY, "init", cwd=folder)
    assert "tolerates 1 broker failure and 0 host failures" in sh(MQDEPLOY, "validate", cwd=folder).stdout
    assert "left alone" in sh(MQDEPLOY, "init", cwd=folder, code=2).stderr
    text = (folder / "cluster.yaml").read_text().split("rabbitmq:", 1)[1]
    assert project(f"name: my-shop\nrabbitmq:{text.replace(chr(10) + '# ', chr(10))}").spec.vhosts["/"].queues


@pytest.mark.parametrize(
    ("module", "heavy"), [("cli.main", "pika"), ("pytest_plugin.hooks", "pika"), ("client", "click")]
)
def test_light_entry_points_import_nothing_heavy(module, heavy):
    loaded = sh(sys.executable, "-c", f"import sys, deployer.{module}; print(*sys.modules)").stdout.split()
    assert not {heavy, "pydantic", "paramiko", "rich", "jinja2", "yaml"} & set(loaded)
