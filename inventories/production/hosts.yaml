ssh:
  user: deploy
  jump: bastion.shop.example
hosts:
  mq1: {ssh: mq1.shop.example, address: 203.0.113.11}
  mq2: {ssh: mq2.shop.example, address: 203.0.113.12}
  mq3: {ssh: mq3.shop.example, address: 203.0.113.13}
  lb1: {ssh: lb1.shop.example, address: 203.0.113.21, roles: [balancer]}
  lb2: {ssh: lb2.shop.example, address: 203.0.113.22, roles: [balancer]}
