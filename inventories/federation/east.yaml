# Two active sites, each with a copy of the other's events. Run up on east, on west, and on east again.
name: east
vhosts:
  shop:
    exchanges:
      events: {type: topic}
    queues:
      orders:
        bindings: [{exchange: events, key: "order.*"}]
    federation:
      west: {cluster: west.yaml, exchanges: [events]}
