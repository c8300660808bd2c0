ssh:
  config: ../../.vagrant/ssh-config
  known_hosts: ../../.vagrant/known_hosts
hosts:
  mq1: {address: 192.168.56.11, roles: [rabbitmq, balancer]}
  mq2: {address: 192.168.56.12, roles: [rabbitmq, balancer]}
  mq3: {address: 192.168.56.13, roles: [rabbitmq]}
