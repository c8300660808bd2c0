# Copy to .github/workflows/ in your application's repository.
name: rabbitmq
on:
  pull_request:
  schedule:
    - cron: "17 5 * * *"

env:
  # Where mqdeploy is installed from: a git URL or a wheel.
  MQDEPLOY_SOURCE: ${{ vars.MQDEPLOY_SOURCE }}

jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: pipx install "$MQDEPLOY_SOURCE"
      - name: Test against a real cluster
        run: mqdeploy run ci/cluster.yaml -- make test
      - name: Prove failover
        run: mqdeploy run ci/cluster.yaml -- mqdeploy drill ci/cluster.yaml --report drill.html
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: drill
          path: drill.html

  drift:
    if: github.event_name == 'schedule'
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: pipx install "$MQDEPLOY_SOURCE"
      - name: Set up SSH
        env:
          KEY: ${{ secrets.DEPLOY_KEY }}
          KNOWN_HOSTS: ${{ vars.KNOWN_HOSTS }}
        run: |
          umask 077
          mkdir -p ~/.ssh
          echo "$KEY" > ~/.ssh/id_ed25519
          echo "$KNOWN_HOSTS" > ~/.ssh/known_hosts
      - name: Fail if production differs from its spec
        run: mqdeploy plan production/cluster.yaml --check
