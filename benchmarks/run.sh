#!/usr/bin/env bash
# Sets kgtrain and its peers up, and measures them. --help lists all that it can measure.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
"$root/launch/setup.sh"
PYTHONPATH=$root exec "$root/.venv/bin/python" -m benchmarks "$@"
