#!/usr/bin/env bash
# Runs the GPU tests and the GPU benchmark, which takes the arguments. It installs nothing.
# KGTRAIN_PYTHON names a Python with torch, Triton, numba, pyarrow, psutil, tqdm, pytest and
# hypothesis. The default is .venv's if that is there, and otherwise python3.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=${KGTRAIN_PYTHON:-$root/.venv/bin/python}
[ -n "${KGTRAIN_PYTHON:-}" ] || [ -x "$python" ] || python=python3
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
export KGTRAIN_CACHE=${KGTRAIN_CACHE:-$root/benchmarks/.work/cache}

case " $* " in *" -h "* | *" --help "*) exec "$python" -m benchmarks.gpu --help ;; esac
"$python" -m benchmarks.gpu --check "$@"
status=0
"$python" -m pytest -q "$root/tests/gpu" || status=$?
"$python" -m benchmarks.gpu "$@"
exit "$status"
