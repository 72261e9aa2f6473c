#!/usr/bin/env bash
# Sets kgtrain up, trains a model and ranks the test split.
#   launch/train.sh [DATA] [flags of `kgtrain train`]
# DATA defaults to the sample graph, and --output to a new folder under runs/.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
"$root/launch/setup.sh"

case "${1:--}" in -*) set -- sample "$@" ;; esac
exec "$root/.venv/bin/kgtrain" train "$@"
