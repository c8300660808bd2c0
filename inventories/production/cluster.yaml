# Three brokers with data disks, and two balancers on hosts of their own. The addresses are examples.
name: shop
inventory: hosts.yaml
rabbitmq:
  version: "4.2"
  memory: 8GiB
  data_dir: /srv/rabbitmq
balancer:
  vip: 203.0.113.10/24
tls:
  names: [mq.shop.example]
users:
  shop-app:
    password: {env: SHOP_PASSWORD}
    permissions: {shop: all}
  grafana:
    tags: [monitoring]
vhosts:
  shop:
    exchanges:
      payment: {type: topic}
    queues:
      card:
        arguments: {x-max-length: 100000}
        bindings: [{exchange: payment, key: "card.*"}]
    policies:
      expire: {pattern: "^card", definition: {message-ttl: 60000}}
