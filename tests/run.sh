#!/usr/bin/env bash
# Sets kgtrain up and runs the tests. Arguments go to pytest: -n 0 keeps to one process.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
launch/setup.sh
exec .venv/bin/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal "$@"
