#!/usr/bin/env bash
# Makes .venv in the checkout, at the pinned versions, unless it is up to date.
#   launch/setup.sh [--gpu]
# PYTHON names the interpreter. The default is 3.11 where there is one, since DGL needs it.
# KGTRAIN_TORCH names PyTorch's build: cpu, cu126, or pypi, which on Linux is for CUDA 13.
# The default suits this host's GPUs. With --gpu, a host that has none prepares for those of others.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

note() { echo "launch/setup.sh: $1" >&2; }

query() { nvidia-smi "--query-gpu=$1" --format=csv,noheader 2>/dev/null; }

# Prints nothing where there is no GPU. An old driver cannot tell a compute capability.
build_for_gpus() {
    { query driver_version,compute_cap || query driver_version || :; } | LC_ALL=C awk -F , '
        $1 + 0 > 0 {
            driver = $1 + 0
            if (!oldest || $2 + 0 < oldest) oldest = $2 + 0
            if ($2 + 0 > newest) newest = $2 + 0
        }
        END {
            if (driver >= 580 && oldest >= 7.5) print "pypi"
            else if (driver >= 525 && oldest >= 5 && newest < 10) print "cu126"
            else if (oldest) printf "cpu driver %d and compute capability %.1f\n", driver, oldest
            else if (driver) printf "cpu driver %d\n", driver
        }'
}

installed=$(cat .venv/torch 2>/dev/null) || [ ! -e .venv/installed ] || installed=pypi
chosen=${KGTRAIN_TORCH:-$(cat .venv/chosen 2>/dev/null || :)}
read -r build unsupported <<<"${chosen:-$(build_for_gpus)}"
if [ -z "$chosen" ] && [ "${build:-cpu}" = cpu ]; then
    # A node without a usable GPU must leave a CUDA build to the nodes that share this checkout.
    build=${installed:-cpu}
    [ "$(uname)" = Linux ] && [ "$build ${1:-}" != "cpu --gpu" ] || build=pypi
fi
[[ $build =~ ^(cpu|cu126|pypi)$ ]] || {
    note "KGTRAIN_TORCH must be cpu, cu126 or pypi"
    exit 1
}

wanted=$({ pwd -P; echo "$build $chosen"; cat pyproject.toml constraints.txt launch/setup.sh; } | cksum)
if [ "$(cat .venv/installed 2>/dev/null)" = "$wanted" ]; then
    # A build that could not be had is tried again only when it is named.
    [ "${KGTRAIN_TORCH:-$installed}" != "$installed" ] || exit 0
fi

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

[ -z "$unsupported" ] || note "PyTorch has no build for $unsupported, so this host can use only its CPU"
source=(torch==2.13.0) index=https://download.pytorch.org/whl/$build
rm -rf .venv/wheel
if [ "$build" != "$installed" ] && [ "$build" != pypi ]; then
    if pip download --quiet --no-deps --retries 1 -d .venv/wheel --index-url "$index" "${source[@]}" 2>/dev/null; then
        source=(.venv/wheel/*.whl)
    else
        note "$index cannot be reached, so PyTorch comes from PyPI. To try again, set KGTRAIN_TORCH=$build"
        build=pypi
    fi
fi
if [ "$build" != "$installed" ]; then
    rm -f .venv/installed .venv/torch
    # The builds have one version, and the libraries of two CUDAs would overwrite each other.
    read -ra others <<<"$(pip freeze | grep -oE '^(torch|nvidia-[a-z0-9-]+)[= ]' | tr '=\n' '  ' || :)"
    [ ${#others[@]} = 0 ] || pip uninstall --quiet --yes "${others[@]}" >&2
fi
install "${source[@]}"
rm -rf .venv/wheel
echo "$build" > .venv/torch
echo "$chosen" > .venv/chosen
# In the default mode, a script beside the checkout would import that folder, and not the package.
install -e '.[dev]' --config-settings editable_mode=compat
echo "$wanted" > .venv/installed
