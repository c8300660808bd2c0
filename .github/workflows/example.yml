# This repository's own example at work: a command against a fresh cluster, then drift and a drill.
name: example
on: [pull_request]

jobs:
  example:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: pipx install .
      - run: mqdeploy run inventories/local/cluster.yaml -- mqdeploy plan inventories/local/cluster.yaml --check
      - run: mqdeploy run inventories/local/cluster.yaml -- mqdeploy drill inventories/local/cluster.yaml
