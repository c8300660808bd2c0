"""The scenarios' names, apart from the code so that --help can list them quickly."""

DEFAULT_SET = ("kill-leader", "isolate-leader", "partition", "kill-haproxy", "isolate-balancer")
SINGLE_FAULTS = (*DEFAULT_SET, "kill-follower", "stop-leader", "freeze-leader", "host-loss")
SCENARIOS = (*SINGLE_FAULTS, "blackout", "chaos", "cut-link")
NEED_CONSENT = ("blackout", "chaos")  # on remote hosts
