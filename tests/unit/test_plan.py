"""The planner's decisions."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deployer.broker.definitions import Key
from deployer.broker.queues import POLICY_KEYS, kinds_of
from deployer.errors import Failure
from deployer.plan import health
from deployer.plan.observed import NodeView, QueueView
from deployer.plan.planner import make_plan
from deployer.plan.topology import matching_policies, policies_by_vhost
from deployer.plan.upgrade import legal_path
from deployer.render.policies import safe_defaults
from deployer.secrets.state import State, newest_state
from tests.unit.support import running, stop, wanted

OLD = {"rabbitmq": {"version": "3.13"}}
NODES = tuple(f"rabbit@demo-rabbit-{number}" for number in (1, 2, 3))


def steps(spec, state, seen, **options):
    plan = make_plan(wanted(spec, state), seen, **options)
    return [f"{step.action} {step.target}" for step in plan.steps if step.action != "store"]


def refusal(spec, state, seen):
    return " ".join(make_plan(wanted(spec, state), seen).objections(frozenset()))


def test_a_finished_cluster_needs_nothing_and_is_healthy():
    state, seen = running({})
    assert not make_plan(wanted({}, state), seen).changes
    assert health.problems(wanted({}, state).layout, seen) == []


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (
            {"rabbitmq": {"memory": "1g"}},
            ["roll rabbit-1", "roll rabbit-2", "roll rabbit-3", "rebalance queue leaders"],
        ),
        ({"balancer": {"router_id": 7}}, ["reload keepalived-2", "reload keepalived-1"]),
        ({"balancer": {"image": "other:1"}}, ["recreate haproxy-2", "recreate haproxy-1", "recreate gateway"]),
        ({"rabbitmq": {"plugins": ["rabbitmq_top"]}}, ["refresh rabbit-1", "refresh rabbit-2", "refresh rabbit-3"]),
        ({"users": {"app": None}}, ["create user app"]),
    ],
)
def test_the_least_disruptive_way_wins_and_the_standby_goes_first(spec, expected):
    assert steps(spec, *running({})) == expected


def test_growing_restarts_nobody():
    state, seen = running({})
    seen.nodes |= {"rabbit-4": NodeView("absent"), "rabbit-5": NodeView("absent")}
    found = steps({"rabbitmq": {"nodes": 5}}, state, seen)
    assert found[3:5] == ["join rabbit-4", "join rabbit-5"] and not any("roll" in step for step in found)


def test_a_stopped_broker_is_repaired_before_any_other_is_touched():
    state, seen = running({})
    stop(seen, "rabbit-3")
    assert steps({"rabbitmq": {"memory": "1g"}}, state, seen)[:2] == ["boot rabbit-3", "roll rabbit-1"]


@pytest.mark.parametrize(("spec", "first"), [({}, "boot rabbit-2, rabbit-3"), (OLD, "force-boot rabbit-2, rabbit-3")])
def test_after_a_power_loss_the_blank_broker_comes_last(spec, first):
    state, seen = running(spec)
    for number in (1, 2, 3):
        stop(seen, f"rabbit-{number}", blank=number == 1)
    assert steps(spec, state, seen) == [first, "join rabbit-1"]
    assert ("--allow force-boot" in refusal(spec, state, seen)) == (spec is OLD)


def test_what_is_unsafe_is_refused():
    state, seen = running({})
    assert "--allow full-stop" in refusal({"tls": "auto"}, state, seen)
    assert "downgrade" in refusal({"rabbitmq": {"version": "4.1"}}, state, seen)
    seen.queues = [QueueView("/", "t", "classic", NODES[0], NODES[:1], NODES[:1], durable=False)]
    assert "transient_nonexcl_queues" in refusal({"rabbitmq": {"version": "4.3"}}, state, seen)
    seen.nodes["rabbit-1"] = replace(seen.nodes["rabbit-1"], alarms=("a disk alarm",))
    assert "degraded" in refusal({"rabbitmq": {"config": {"heartbeat": 9}}}, state, seen)
    assert refusal({"rabbitmq": {"config": {"disk_free_limit.absolute": "1GB"}}}, state, seen) == ""
    seen.nodes["rabbit-1"] = NodeView("serving", frozenset(NODES[:1]))
    seen.nodes |= dict.fromkeys(("rabbit-2", "rabbit-3"), NodeView("serving", frozenset(NODES[1:])))
    assert "separate clusters" in refusal({}, state, seen)


def test_a_broker_that_only_we_cannot_reach_is_never_restarted():
    state, seen = running({})
    seen.nodes = dict.fromkeys(seen.nodes, NodeView("unmanageable"))
    assert steps({"rabbitmq": {"memory": "1g"}}, state, seen) == []
    assert "firewall" in refusal({}, state, seen)


def test_flags_go_on_before_an_upgrade_and_khepri_only_by_name():
    state, seen = running({})
    seen.disabled_flags = {"khepri_db": "stable", "new": "stable", "wild": "experimental"}
    assert steps({}, state, seen) == ["enable new"]
    assert steps({"rabbitmq": {"version": "4.3"}}, state, seen)[:3] == [
        "enable new",
        "enable khepri_db",
        "roll rabbit-1",
    ]
    assert "--allow khepri" in refusal({"rabbitmq": {"version": "4.3"}}, state, seen)
    assert [legal_path("3.13", goal) for goal in ("4.0", "4.2", "4.3")] == [["4.0"], ["4.2"], ["4.2", "4.3"]]


def test_health_compares_every_view():
    state, seen = running({})
    seen.holders.append("balancer-2")
    seen.nodes["rabbit-2"] = replace(seen.nodes["rabbit-2"], running=frozenset(NODES[1:]))
    seen.queues = [QueueView("/", "q", "quorum", NODES[0], NODES[:1], NODES[:1])]
    said = " ".join(health.problems(wanted({}, state).layout, seen))
    assert all(
        words in said for words in ("all hold the VIP", "is partitioned from", "Short of replicas", "no policy applies")
    )


def test_the_newest_readable_state_wins_and_strangers_are_refused():
    old = State(revision=1)
    new = old.model_copy(update={"revision": 2})
    assert newest_state([old.as_file(), new.as_file(), {}]) == new
    assert newest_state([old.as_file() | {name: data[:50] for name, data in new.as_file().items()}]) == old
    with pytest.raises(Failure, match="two different clusters"):
        newest_state([old.as_file(), State().as_file()])
    with pytest.raises(Failure, match="newer mqdeploy"):
        newest_state([State(format=2).as_file()])


NAMES = st.sampled_from(["a", "b", "ab", "c d", "é/#"])
QUEUES = st.fixed_dictionaries(
    {
        "type": st.sampled_from(["quorum", "classic"]),
        "arguments": st.dictionaries(st.just("x-max-length"), st.integers(1, 2)),
    },
    optional={
        "bindings": st.lists(st.fixed_dictionaries({"exchange": st.just("amq.topic"), "key": NAMES}), max_size=2)
    },
)
DEFINITIONS = st.dictionaries(
    st.sampled_from(["message-ttl", "delivery-limit", "max-length-bytes", "queue-version"]),
    st.integers(1, 2),
    min_size=1,
)
POLICIES = st.lists(st.tuples(st.sampled_from(["a", "^b", ".*"]), DEFINITIONS), max_size=3).map(
    lambda found: {
        f"p{n}": {"pattern": pattern, "definition": keys, "priority": n} for n, (pattern, keys) in enumerate(found)
    }
)
VHOSTS = st.fixed_dictionaries({"queues": st.dictionaries(NAMES, QUEUES, max_size=3), "policies": POLICIES})
SPECS = st.fixed_dictionaries(
    {
        "vhosts": st.dictionaries(NAMES, VHOSTS, max_size=2),
        "users": st.dictionaries(NAMES, st.fixed_dictionaries({"password": NAMES}), max_size=2),
    }
)


@given(SPECS, SPECS, st.booleans())
def test_after_the_first_step_exactly_the_rest_remains(before, after, prune):
    state, seen = running(before)
    goal = wanted(after, state)
    remaining = make_plan(goal, seen, prune=prune).steps
    while remaining:
        first = remaining.pop(0)
        if first.action == "delete":
            del seen.definitions[first.key]
        else:
            seen.definitions[first.key] = first.body
        assert make_plan(goal, seen, prune=prune).steps == remaining
    assert goal.definitions.keys() <= seen.definitions.keys()


@given(POLICIES, NAMES, st.sampled_from(["quorum", "classic", "stream"]), st.booleans())
def test_no_policy_of_a_users_switches_off_the_defaults(policies, name, kind, mirrored):
    it = wanted(
        {"vhosts": {"/": {"policies": policies}}} | (OLD | {"replication": {"mode": "mirror"}} if mirrored else {})
    )
    [policy] = matching_policies(policies_by_vhost(it.definitions)["/"], kind, name)
    assert kinds_of(policy["apply-to"]) == [kind]
    assert policy["definition"].keys() >= safe_defaults(it.layout.project, kind).keys()
    assert {key for key in policy["definition"] if not key.startswith("ha-")} <= POLICY_KEYS[kind]


def test_a_queue_that_could_not_be_counted_is_not_taken_for_empty():
    state, seen = running({"vhosts": {"/": {"queues": {"q": None}}}})
    [step] = make_plan(wanted({}, state), seen, prune=True).steps
    assert (step.key, step.consent) == (Key("queue", "/", "q"), "delete-queue")


def test_a_join_that_was_cut_short_is_no_lost_majority():
    state, seen = running({"rabbitmq": {"nodes": 1}})
    state.members["rabbit-2"] = state.members["rabbit-1"].model_copy(update={"joined": False})
    seen.nodes |= {"rabbit-2": NodeView("absent", blank=True), "rabbit-3": NodeView("absent")}
    assert refusal({}, state, seen) == ""
    assert steps({}, state, seen)[1:3] == ["join rabbit-2", "join rabbit-3"]


def test_a_broker_that_the_cluster_has_forgotten_is_not_started_again():
    state, seen = running({})
    stop(seen, "rabbit-3")
    seen.nodes |= dict.fromkeys(("rabbit-1", "rabbit-2"), NodeView("serving", frozenset(NODES[:2])))
    assert [step for step in steps({"rabbitmq": {"nodes": 2}}, state, seen) if "rabbit-3" in step] == [
        "retire rabbit-3"
    ]


def test_changes_that_cannot_be_checked_or_combined_are_refused():
    state, seen = running(OLD | {"replication": {"mode": "mirror"}})
    assert "can't also remove or upgrade" in refusal({"tls": "auto"}, state, seen)
    seen.queues = None
    assert "can't be ruled out" in refusal({}, state, seen)


def test_a_changed_subscription_keeps_no_old_route():
    def spec(**subscription):
        return {"vhosts": {"/": {"topics": {"t": {"subscriptions": {"s": subscription}}}}}}

    state, seen = running(spec(retry={"delay": "5s"}))
    deleted = [step for step in steps(spec(retry={"delay": "9s"}), state, seen) if step.startswith("delete")]
    assert len(deleted) == 2 and all("binding" in step and ":5s" in step for step in deleted)
    assert "changes its kind" in refusal(spec(ordered={}), state, seen)


def test_the_last_balancer_that_is_not_drained_stays():
    state, seen = running({})
    state.drained = ["haproxy-1"]
    assert refusal({}, state, seen) == ""
    assert "No balancer would be left" in refusal({"balancer": {"count": 1}}, state, seen)


def test_a_lost_majority_is_refused_until_the_survivor_stands_alone():
    state, seen = running({})
    stop(seen, "rabbit-1", blank=True)
    stop(seen, "rabbit-2", blank=True)
    assert "majority is lost" in refusal({}, state, seen)
    alone = frozenset({"rabbit@demo-rabbit-3"})
    seen.nodes["rabbit-3"] = NodeView("serving", alone, alone)
    assert refusal({}, state, seen) == ""
    assert steps({}, state, seen)[:2] == ["join rabbit-1", "join rabbit-2"]


def test_no_keepalived_runs_while_the_others_do_not_know_it():
    def of_keepalived(spec, *cluster):
        return [step.split(",")[0] for step in steps(spec, *cluster) if "keepalived" in step]

    three = {"balancer": {"count": 3}}
    assert of_keepalived(three, *running({})) == ["reload keepalived-2", "reload keepalived-1", "start keepalived-3"]
    state, seen = running(three)
    assert of_keepalived({}, state, seen) == ["remove keepalived-3", "reload keepalived-2", "reload keepalived-1"]
    seen.backends |= {"balancer-1": None, "balancer-2": None}
    assert of_keepalived({}, state, seen)[-1] == "remove keepalived-3"
