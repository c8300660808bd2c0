# The cluster that most tests share, through mqdeploy's own pytest plugin.
name: shared
rabbitmq:
  plugins: [rabbitmq_mqtt]
users:
  app:
    permissions: {/: all, trade: all}
vhosts:
  trade:
    topics:
      created:
        delays: [1s, 4s]
        retention: 7d
        subscriptions:
          billing: {retry: {attempts: 3, delay: 200ms}}
          search: {filter: {region: [eu, uk]}}
          ledger: {ordered: {shards: 4}}
          metrics: {at_most_once: true}
          cache: {broadcast: true}
      jobs:
        subscriptions: {worker: }
      slow:
        delays: [3s]
        subscriptions: {worker: {retry: {attempts: 2, delay: 3s}}}
      picky:
        subscriptions: {only: {filter: {tag: wanted}}}
