# One broker takes all clients. When it fails another takes over, and stays active.
name: standby
balancer:
  strategy: standby
