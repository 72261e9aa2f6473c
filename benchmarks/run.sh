#!/usr/bin/env bash
# Sets kgtrain and DGL-KE up, and measures both. `benchmarks/run.sh --help` lists the parts.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
"$root/launch/setup.sh"
PYTHONPATH=$root exec "$root/.venv/bin/python" -m benchmarks "$@"
