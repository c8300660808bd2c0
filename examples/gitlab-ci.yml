# Copy to .gitlab-ci.yml. MQDEPLOY_SOURCE is a git URL or a wheel.
# The test job needs a shell runner with Docker, since the cluster's ports are on the engine's loopback.
default:
  before_script:
    - python3 -m venv .venv
    - .venv/bin/pip install "$MQDEPLOY_SOURCE"

test:
  script:
    - .venv/bin/mqdeploy run ci/cluster.yaml -- make test
    - .venv/bin/mqdeploy run ci/cluster.yaml -- .venv/bin/mqdeploy drill ci/cluster.yaml --junit drill.xml
  artifacts:
    when: always
    reports:
      junit: drill.xml

drift:
  rules:
    - if: $CI_PIPELINE_SOURCE == "schedule"
  script:
    - .venv/bin/mqdeploy plan production/cluster.yaml --check
