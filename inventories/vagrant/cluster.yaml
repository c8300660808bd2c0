# For the Vagrantfile's three hosts: `vagrant up && vagrant ssh-config > .vagrant/ssh-config`, then see docs/hosts.md.
name: vagrant
inventory: hosts.yaml
rabbitmq:
  memory: 1GiB
balancer:
  vip: 192.168.56.100/24
