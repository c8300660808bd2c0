# One topic with every kind of subscription.
name: topics
users:
  trading:
    permissions: {trading: all}
vhosts:
  trading:
    topics:
      trade.created:
        delays: [10s, 5m]
        retention: 7d
        subscriptions:
          billing: {retry: {attempts: 3, delay: 5s}}
          search: {filter: {region: eu}}
          ledger: {ordered: {shards: 4}}
          metrics: {at_most_once: true}
          cache: {broadcast: true}
