#!/usr/bin/env bash
# Sets kgtrain up and runs the tests. Arguments go to pytest: -n 0 keeps to one process.
# The tests that are marked slow run only with -m slow, or with -m '' for all.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
launch/setup.sh
# Threads that spin while they wait would take the cores from the other processes.
export OMP_NUM_THREADS=1
# The tests start hundreds of processes, and each would compile the source again.
.venv/bin/python -m compileall -q kgtrain
# Some tests wait for a timeout, so a small machine gets more processes than cores.
exec .venv/bin/python -m pytest -q -n 3 --dist worksteal -m "not slow" "$@"
