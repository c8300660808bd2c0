#!/bin/sh
# Installs the Debian packages that the named jobs lack. Elsewhere it only names them.
set -eu
missing=""
need() { command -v "$1" >/dev/null || [ -x "/usr/sbin/$1" ] || missing="$missing ${2:-$1}"; }

for job in "$@"; do
    case $job in
        images)
            # Used only where no registry can be reached.
            need mmdebstrap
            [ "$(id -u)" = 0 ] || need newuidmap uidmap ;;
        tests)
            need ssh openssh-client
            need prometheus
            need promtool prometheus
            if [ ! -x .venv/bin/actionlint ]; then
                micromamba create --yes --quiet --prefix "$PWD/.venv/conda" --channel conda-forge actionlint
                ln -s ../conda/bin/actionlint .venv/bin/
            fi ;;
        long)
            need vagrant
            need docker-registry ;;
        benchmarks)
            need vde_switch vde-switch
            need wirefilter vde-wirefilter ;;
    esac
done
[ -n "$missing" ] || exit 0

sudo=""
[ "$(id -u)" = 0 ] || sudo="sudo -n"
if command -v apt-get >/dev/null && $sudo true 2>/dev/null; then
    echo "Installing$missing"
    # One broken third-party source must not stop this.
    $sudo apt-get update -qq || true
    # shellcheck disable=SC2086
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $missing >/dev/null
else
    echo "Not installed, and perhaps needed later:$missing" >&2
fi
