"""What each scenario breaks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

from deployer.broker import ports
from deployer.converge.observe import holds_vip, list_queues, live_apis
from deployer.converge.session import Session
from deployer.errors import Failure
from deployer.images import names, supply
from deployer.plan.observed import QueueView
from deployer.proof.drill import faults
from deployer.proof.drill.faults import Fault
from deployer.render.layout import PEERS_PORT, STATS_PORT, Balancer, Broker
from deployer.spec.project import Project
from deployer.waiting import each

_PEER_PORTS = f"{{ {ports.EPMD}, {ports.DISTRIBUTION}, 6000-6500 }}"  # the last are for streams


@dataclass(frozen=True)
class Blow:
    text: str
    faults: list[Fault]
    survivable: bool = True  # clients should be served again before it is healed
    one_suffices: bool = False  # a link runs on one broker, so only its fault sees traffic


def unfit(project: Project, scenario: str) -> str | None:
    """Why this cluster can't run the scenario."""
    if scenario in ("kill-haproxy", "isolate-balancer") and not project.balancer_hosts:
        return "there is no balancer"
    if scenario == "cut-link" and not project.fars:
        return "no shovel or federation leads to another cluster's spec"
    if scenario in ("kill-follower", "partition") and project.nodes < 2:
        return "there is only one broker"
    return None


@dataclass(frozen=True)
class Stage:
    session: Session

    def blow(self, scenario: str, vhost: str, queue: str) -> Blow:
        if scenario in ("kill-haproxy", "isolate-balancer"):
            balancer = self.front_balancer()
            return self.kill_haproxy(balancer) if scenario == "kill-haproxy" else self.isolate_balancer(balancer)
        if scenario == "blackout":
            return Blow("killed all brokers", [self._kill(it) for it in self.session.layout.brokers], survivable=False)
        view = self.queue(vhost, queue)
        leader = next(broker for broker in self.session.layout.brokers if broker.node == view.leader)
        if scenario == "kill-follower":
            others = [broker for broker in self.session.layout.brokers if broker != leader]
            return self.hit("kill", max(others, key=lambda broker: broker.node in view.members))
        if scenario == "host-loss":
            return self.lose_host(leader)
        return self.hit(scenario.removesuffix("-leader"), leader)

    def queue(self, vhost: str, name: str) -> QueueView:
        self.session.look_at_containers()
        for view in list_queues(live_apis(self.session)[0], vhost):
            if view.name == name:
                return view
        raise Failure(f"There is no queue {name} in the vhost {vhost}; declare it first.")

    def front_balancer(self) -> Balancer:
        balancers = self.session.layout.balancers
        holds = each(lambda balancer: holds_vip(self.session, balancer), balancers)
        return balancers[holds.index(True) if True in holds else 0]

    def hit(self, how: str, broker: Broker) -> Blow:
        host, survivable = self.session.hosts[broker.host], self.session.project.broker_failures_tolerated > 0
        if how == "partition":
            fault = self._silence(broker.host, broker.container, self._peer_traffic())
            return Blow(f"cut {broker.service} off from its peers", [fault], survivable)
        if how == "isolate":
            return Blow(f"cut {broker.service} off", [self._isolate(broker)], survivable)
        word, fault = {
            "kill": ("killed", self._kill(broker)),
            "stop": ("stopped", faults.stop(host, broker.container)),
            "freeze": ("froze", faults.freeze(host, broker.container)),
        }[how]
        return Blow(f"{word} {broker.service}", [fault], survivable)

    def kill_haproxy(self, balancer: Balancer) -> Blow:
        fault = faults.kill(self.session.hosts[balancer.host], self.session.layout.container(balancer.haproxy))
        return Blow(f"killed {balancer.haproxy}", [fault], self.session.layout.vip_can_move)

    def isolate_balancer(self, balancer: Balancer) -> Blow:
        layout = self.session.layout
        owner = layout.container(balancer.keepalived or balancer.haproxy)
        matches = faults.EVERYTHING if layout.local else self._balancer_traffic(balancer)
        return Blow(
            f"cut {balancer.name} off", [self._silence(balancer.host, owner, matches, layout.vip)], layout.vip_can_move
        )

    def lose_host(self, broker: Broker) -> Blow:
        """Silence first, so that nobody gets a reset. Locally, the broker and the VIP's holder stand for one host."""
        layout, host = self.session.layout, self.session.hosts[broker.host]
        near = [self.front_balancer()] if layout.local and layout.balancers else layout.balancers
        near = [balancer for balancer in near if balancer.host == broker.host]
        theirs = [layout.container(name) for it in near for name in (it.keepalived, it.haproxy) if name]
        survivable = self.session.project.broker_failures_tolerated > 0 and (layout.vip_can_move or not near)
        if not layout.local:
            matches = [*self._broker_traffic(broker), *(match for it in near for match in self._balancer_traffic(it))]
            silence = self._silence(broker.host, "", matches, layout.vip if near else None)
            return Blow(f"lost {broker.host}", [silence.then(faults.kill(host, *theirs, broker.container))], survivable)
        parts = [*(self.isolate_balancer(it).faults[0] for it in near), self._isolate(broker)]
        fault = reduce(Fault.beside, parts).then(faults.kill(host, *theirs, broker.container))
        return Blow(f"lost {' and '.join([broker.service, *(it.name for it in near)])}", [fault], survivable)

    def cut_from(self, addresses: list[str]) -> Blow:
        matches = [f"ip {end} {{ {', '.join(addresses)} }}" for end in ("daddr", "saddr")]
        cuts = [self._silence(broker.host, broker.container, matches) for broker in self.session.layout.brokers]
        return Blow("cut the two sites apart", cuts, survivable=False, one_suffices=True)

    def _kill(self, broker: Broker) -> Fault:
        return faults.kill(self.session.hosts[broker.host], broker.container)

    def _isolate(self, broker: Broker) -> Fault:
        matches = faults.EVERYTHING if self.session.layout.local else self._broker_traffic(broker)
        return self._silence(broker.host, broker.container, matches)

    # On a real host, only our own ports are cut: SSH and whatever else runs there carry on.

    def _peer_traffic(self) -> list[str]:
        peers = ", ".join(broker.address for broker in self.session.layout.brokers)
        between = f"ip saddr {{ {peers} }} ip daddr {{ {peers} }}"
        return [f"{way} {between} tcp {end} {_PEER_PORTS}" for way in faults.EVERYTHING for end in ("sport", "dport")]

    def _broker_traffic(self, broker: Broker) -> list[str]:
        served = [ports.METRICS, *(port.back for port in self.session.layout.balanced)]
        return [*self._peer_traffic(), *_both_ways(broker.address, served)]

    def _balancer_traffic(self, balancer: Balancer) -> list[str]:
        layout = self.session.layout
        matches = [match for broker in layout.brokers for match in _both_ways(broker.address, [ports.METRICS])]
        # Only the checks that leave from here, not those that come in for this host's broker.
        matches = [match for match in matches if balancer.address not in match.split()]
        matches += [f"ip saddr {balancer.address} ip daddr {balancer.address} tcp dport {ports.METRICS}"]
        for other in layout.balancers:
            matches += _both_ways(other.address, [STATS_PORT, PEERS_PORT])
            matches += [f"ip protocol 112 ip saddr {other.address}"]
        if layout.vip:
            return [*matches, f"ip daddr {layout.vip}", f"ip saddr {layout.vip}"]
        return matches + _both_ways(balancer.address, [port.front for port in layout.balanced])

    def _silence(self, host: str, container: str, matches: Sequence[str], vip: str | None = None) -> Fault:
        network = f"container:{container}" if self.session.layout.local else "host"
        return faults.silence(self.session.hosts[host], self.toolbox, self.session.project.name, network, matches, vip)

    @cached_property
    def toolbox(self) -> str:
        def ensure(host: str) -> None:
            if not self.session.dockers[host].image(names.KEEPALIVED):
                supply.fetch(self.session.project, self.session.dockers[host], names.KEEPALIVED)

        each(ensure, self.session.project.hosts)
        return names.KEEPALIVED


def _both_ways(address: str, numbers: list[int]) -> list[str]:
    listed = f"{{ {', '.join(map(str, numbers))} }}"
    return [f"ip daddr {address} tcp dport {listed}", f"ip saddr {address} tcp sport {listed}"]
