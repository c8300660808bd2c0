# A host as mqdeploy expects one: sshd, Docker and Compose, and no Python.
FROM localhost/mqdeploy/base:trixie
RUN apt-get update -qq \
 && apt-get install -qq --no-install-recommends docker-cli docker-compose docker.io iproute2 iptables nftables \
    openssh-server procps sudo tini \
 && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_* \
 && useradd --create-home --shell /bin/sh --password '*' deploy \
 && echo 'deploy ALL=(ALL) NOPASSWD: ALL' > /etc/sudoers.d/deploy
COPY boot.sh /boot.sh
ENTRYPOINT ["tini", "--", "sh", "/boot.sh"]
