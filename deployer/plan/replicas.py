"""How many copies each queue should have, and the steps that give it them."""

from collections import Counter

from deployer.plan.observed import QueueView, Seen
from deployer.plan.steps import Plan, Step, Wanted
from deployer.spec.project import Project


def copies_wanted(project: Project, queue: QueueView) -> int:
    if queue.type == "classic":
        exact = queue.mirrored and queue.settings.get("ha-mode") == "exactly"
        count = queue.settings["ha-params"] if exact else len(queue.members)
    else:
        argument = "x-quorum-initial-group-size" if queue.type == "quorum" else "x-initial-cluster-size"
        count = queue.arguments.get(argument, project.quorum_replicas)
    return min(int(count), project.nodes)


def only_copies(seen: Seen, node: str) -> list[QueueView]:
    """The queues that would go with this node. Replicated ones get a copy elsewhere first, if they still run."""
    return [
        queue
        for queue in seen.queues or ()
        if queue.members == (node,)
        and queue.durable
        and not queue.exclusive
        and not (queue.online and (queue.type != "classic" or queue.mirrored))
    ]


def restore(plan: Plan, wanted: Wanted, seen: Seen) -> None:
    layout = wanted.layout
    staying = {broker.node for broker in layout.brokers}
    serving = [broker.node for broker in layout.brokers if seen.nodes[broker.service].condition == "serving"]
    queues = [queue for queue in seen.queues or () if queue.type != "classic"]
    load = Counter(node for queue in queues for node in queue.members)
    for queue in queues:
        if len(queue.online) <= len(queue.members) // 2:
            continue  # it can't agree to a change
        where = {"vhost": queue.vhost, "name": queue.name, "type": queue.type}
        for node in queue.members:
            if node not in seen.members:
                body = where | {"node": node, "drop": True, "add": False}
                plan.steps.append(Step("replicate", str(queue), f"it still counts on {node}, which is gone", body=body))
            elif node in serving and node not in queue.online and queue.type == "quorum":
                body = where | {"node": node, "drop": True, "add": True}
                plan.steps.append(Step("replicate", str(queue), f"its replica on {node} does not run", body=body))
        short = copies_wanted(layout.project, queue) - len(staying.intersection(queue.members))
        free = sorted((node for node in serving if node not in queue.members), key=lambda node: load[node])
        for node in free[: max(short, 0)]:
            load[node] += 1
            body = where | {"node": node, "drop": False, "add": True}
            plan.steps.append(Step("replicate", str(queue), f"short of replicas; one more on {node}", body=body))
