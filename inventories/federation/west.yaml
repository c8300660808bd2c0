# Two active sites, each with a copy of the other's events. Run up on east, on west, and on east again.
name: west
vhosts:
  shop:
    exchanges:
      events: {type: topic}
    queues:
      orders:
        bindings: [{exchange: events, key: "order.*"}]
    federation:
      east: {cluster: east.yaml, exchanges: [events]}
