#!/usr/bin/env bash
# Makes .venv in the checkout, at the pinned versions, unless it is up to date.
#   launch/setup.sh [--gpu]
# PYTHON names the interpreter. The default is 3.11 where there is one, since DGL needs it.
# KGTRAIN_TORCH names PyTorch's build: cpu, cu126, or pypi, which on Linux is for CUDA 13.
# The default suits this host's GPUs. With --gpu, a host that has none prepares for those of others.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

note() { echo "launch/setup.sh: $1" >&2; }

# Prints nothing where there is no GPU.
build_for_gpus() {
    { nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null || :; } |
        LC_ALL=C awk -F , '
            $1 + 0 > 0 && $2 + 0 > 0 {
                driver = $1 + 0
                if (!oldest || $2 + 0 < oldest) oldest = $2 + 0
                if ($2 + 0 > newest) newest = $2 + 0
            }
            END {
                if (driver >= 580 && oldest >= 7.5) print "pypi"
                else if (driver >= 525 && oldest >= 5 && newest < 10) print "cu126"
                else if (driver) printf "cpu driver %d and compute capability %.1f\n", driver, oldest
            }'
}

installed=$(cat .venv/torch 2>/dev/null || :)
read -r build unsupported <<<"${KGTRAIN_TORCH:-$(build_for_gpus)}"
if [ -z "$build" ]; then
    # A node without a GPU must leave a CUDA build to the nodes that share this checkout.
    build=${installed:-cpu}
    [ "$(uname)" = Linux ] && [ "$build ${1:-}" != "cpu --gpu" ] || build=pypi
fi
[[ $build =~ ^(cpu|cu126|pypi)$ ]] || {
    note "KGTRAIN_TORCH must be cpu, cu126 or pypi"
    exit 1
}

wanted=$({ pwd -P; echo "$build"; cat pyproject.toml constraints.txt launch/setup.sh; } | cksum)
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
pip() { .venv/bin/python -m pip --disable-pip-version-check "$@"; }
install() { pip install --quiet -c constraints.txt "$@" >&2; }

if [ "$build" != "$installed" ]; then
    rm -f .venv/installed .venv/torch
    [ -z "$unsupported" ] || note "PyTorch has no build for $unsupported, so only the CPU can be used"
    # The builds have one version, and the libraries of two CUDAs would overwrite each other.
    read -ra others <<<"$(pip freeze | grep -oE '^(torch|nvidia-[a-z0-9-]+)==' | tr '=\n' '  ' || :)"
    [ ${#others[@]} = 0 ] || pip uninstall --quiet --yes "${others[@]}" >&2
    index=https://download.pytorch.org/whl/$build
    [ "$build" = pypi ] || install --no-deps --retries 1 --index-url "$index" torch==2.13.0 2>/dev/null ||
        note "PyTorch is not to be had from $index, so it comes from PyPI. To try again, delete .venv"
fi
install torch==2.13.0
echo "$build" > .venv/torch
# In the default mode, a script beside the checkout would import that folder, and not the package.
install -e '.[dev]' --config-settings editable_mode=compat
echo "$wanted" > .venv/installed
