# The tutorials' layout: two brokers with mirrored queues behind one HAProxy.
name: mirror
rabbitmq:
  version: "3.13"
  nodes: 2
replication:
  mode: mirror
balancer:
  count: 1
# One broker serves on alone, so a partition can lose confirmed messages. With no-redundancy it would pause instead.
accept: [split-brain]
