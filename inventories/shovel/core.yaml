# Where edge.yaml's shovel delivers.
name: core
vhosts:
  shop:
    queues:
      orders:
