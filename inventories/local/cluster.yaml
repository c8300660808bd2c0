# Three brokers, two balancers and a VIP on the local Docker engine. `make up` deploys this.
name: demo
