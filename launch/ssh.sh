#!/usr/bin/env bash
# Trains on several hosts, with torchrun on each, over ssh. --help lists the flags.
#   launch/ssh.sh --hosts A,B,... [--ranks_per_host N] [--dry_run] DATA [flags of `kgtrain train`]
# KGTRAIN_PYTHON names a Python that has kgtrain. The default is .venv's, which is set up here only.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
gpu=
[[ ! " $* " =~ \ --gpu[=\ ][0-9] ]] || gpu=--gpu
[ -n "${KGTRAIN_PYTHON:-}" ] || "$root/launch/setup.sh" $gpu

exec "${KGTRAIN_PYTHON:-$root/.venv/bin/python}" -P -m kgtrain.cli.ssh "$@"
