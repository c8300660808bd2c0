"""Checks that span several keys of a spec, and notices about it."""

from collections.abc import Callable, Iterator
from datetime import date

from deployer.spec import references
from deployer.spec.problems import Problem
from deployer.spec.project import Project

MIN_MEMORY = 512 << 20


def _mirroring(project: Project) -> Iterator[Problem]:
    spec = project.spec
    if spec.mirrored and not spec.series.mirroring:
        yield Problem(
            ("replication", "mode"),
            f"RabbitMQ 4.0 removed mirroring, so on {spec.rabbitmq.version} each queue would have one copy; "
            'use mode: quorum, or version: "3.13"',
        )


def _redundancy(project: Project) -> Iterator[Problem]:
    spec = project.spec
    if project.replicas > project.nodes:
        yield Problem(("replication", "replicas"), f"more than the {project.nodes} brokers; lower it or add brokers")
    elif spec.mirrored and project.nodes == 2 and not spec.accept:
        yield Problem(
            ("rabbitmq", "nodes"),
            "two brokers cannot survive a failure safely; use three, or add accept: [no-redundancy] (a lone broker "
            "pauses) or accept: [split-brain] (it serves on, and a partition can lose confirmed messages)",
        )
    elif project.inventory and not project.host_failures_tolerated and "no-redundancy" not in spec.accept:
        yield Problem(
            ("inventory",),
            f"this layout tolerates 0 host failures (brokers: {project.nodes}, replicas: {project.replicas}, balancers: "
            f"{len(project.balancer_hosts)}); use three brokers and two balancers, or add accept: [no-redundancy]",
        )


def _placement(project: Project) -> Iterator[Problem]:
    spec, vip = project.spec, project.spec.balancer.vip
    if project.inventory:
        if spec.rabbitmq.nodes not in (None, project.nodes):
            yield Problem(("rabbitmq", "nodes"), f"the inventory has {project.nodes} rabbitmq hosts; remove this key")
        if spec.balancer.count not in (None, count := len(project.balancer_hosts)):
            yield Problem(("balancer", "count"), f"the inventory has {count} balancer hosts; remove this key")
        for name, machine in project.inventory.hosts.items():
            if vip and machine.address == str(vip.ip):
                yield Problem(("balancer", "vip"), f"this is the address of {name}; choose a free one")
    else:
        if spec.rabbitmq.data_dir:
            yield Problem(("rabbitmq", "data_dir"), "a local engine keeps data in volumes; remove this key")
        if vip and 24 < vip.network.prefixlen < 32:
            yield Problem(("balancer", "vip"), "a local cluster takes the VIP's whole /24; use /24 or leave vip out")
    if not project.balancer_hosts:
        if vip:
            yield Problem(("balancer", "vip"), "there is no balancer to hold it; add balancers or remove this key")
        if spec.balancer.strategy == "standby":
            yield Problem(("balancer", "strategy"), "standby needs a balancer; add one or remove this key")


def _settings(project: Project) -> Iterator[Problem]:
    rabbitmq = project.spec.rabbitmq
    if rabbitmq.memory < MIN_MEMORY:
        yield Problem(("rabbitmq", "memory"), "too little for a broker; give it 512MiB or more, with the unit")
    heartbeat = rabbitmq.config.get("heartbeat", "0")
    if not heartbeat.isdecimal() or int(heartbeat[:9]) > 65535:
        yield Problem(("rabbitmq", "config", "heartbeat"), "must be seconds from 0 to 65535; the default is 60")


# Each rule with the keys that it reads: it is skipped while one of those is invalid.
RULES: list[tuple[Callable[[Project], Iterator[Problem]], set[str]]] = [
    (_mirroring, {"version", "mode"}),
    (_redundancy, {"inventory", "nodes", "count", "mode", "replicas", "accept"}),
    (_placement, {"inventory", "count"}),
    (_settings, set()),
    (references.check, {"users", "vhosts", "mode", "plugins"}),
]


def notices(project: Project, today: date) -> Iterator[str]:
    spec = project.spec
    if spec.series.support_ends < today:
        yield f"RabbitMQ {spec.series.name} is out of community support since {spec.series.support_ends}."
    if spec.mirrored:
        yield (
            "Mirroring is the weaker guarantee: it can lose confirmed messages in a partition, and RabbitMQ 4 has "
            "removed it. Prefer quorum queues."
        )
    if not project.broker_failures_tolerated:
        yield "This layout cannot survive a broker failure; that takes three brokers and three replicas."
    elif not project.host_failures_tolerated:
        yield "This layout cannot survive a host failure" + (
            "." if project.inventory else ": everything runs on one engine."
        )
    if project.inventory and not spec.tls:
        yield "TLS is off: passwords and messages cross the network in clear."
