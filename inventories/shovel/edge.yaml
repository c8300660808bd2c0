# An edge site that keeps accepting orders while the core is out of reach. Run up on core.yaml first.
name: edge
vhosts:
  shop:
    queues:
      outbox:
    shovels:
      to-core:
        from: {queue: outbox}
        to: {cluster: core.yaml, queue: orders}
