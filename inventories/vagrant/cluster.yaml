# For the three hosts of the Vagrantfile; docs/hosts.md has the steps.
name: vagrant
inventory: hosts.yaml
rabbitmq:
  memory: 1GiB
balancer:
  vip: 192.168.56.100/24
