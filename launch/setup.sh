#!/usr/bin/env bash
# Makes .venv in the checkout, at the pinned versions, unless it is up to date.
# PYTHON names the interpreter. The default is 3.11 where there is one, since DGL needs it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

wanted=$({ pwd -P; cat pyproject.toml constraints.txt launch/setup.sh; } | cksum)
[ "$(cat .venv/installed 2>/dev/null)" != "$wanted" ] || exit 0

if [ -z "${PYTHON:-}" ]; then
    python3.11 -c '' 2>/dev/null && PYTHON=python3.11 || PYTHON=python3
fi
"$PYTHON" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' || {
    echo "the pinned versions need Python 3.11 to 3.13: set PYTHON to one" >&2
    exit 1
}

echo "Installing kgtrain in $PWD/.venv" >&2
.venv/bin/python -m pip --version >/dev/null 2>&1 || "$PYTHON" -m venv .venv
install() {
    .venv/bin/python -m pip install --quiet --disable-pip-version-check -c constraints.txt "$@" >&2
}
install torch==2.13.0
# In the default mode, a script beside the checkout would import that folder, and not the package.
install -e '.[dev]' --config-settings editable_mode=compat
echo "$wanted" > .venv/installed
