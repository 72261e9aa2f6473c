#!/usr/bin/env bash
# Trains on this host, with the tables sharded over one rank for each GPU.
#   launch/multi_gpu.sh [--num_proc N] [--dry_run] DATA [flags of `kgtrain train`]
# The ranks compute on the CPU for now: this version has no GPU path.
# It counts CUDA_VISIBLE_DEVICES, or else what nvidia-smi lists, unless --num_proc gives a count.
# KGTRAIN_PYTHON names a Python that has kgtrain. The default is .venv's, which is set up.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

count_gpus() {
    local count=0 device devices
    if [ -n "${CUDA_VISIBLE_DEVICES+set}" ]; then
        IFS=', ' read -ra devices <<<"$CUDA_VISIBLE_DEVICES"
        for device in ${devices[@]+"${devices[@]}"}; do
            # As in CUDA, the list ends at an entry that names no device, such as -1.
            [[ $device =~ ^([0-9]+|GPU-.+|MIG-.+)$ ]] || break
            count=$((count + 1))
        done
    elif command -v nvidia-smi >/dev/null; then
        count=$(nvidia-smi -L | grep -c '^GPU ' || true)
    fi
    echo "$count"
}

command=("${KGTRAIN_PYTHON:-$root/.venv/bin/python}" -P -m kgtrain train --sharded)
is_dry=false is_counted=false
for word in "$@"; do
    case $word in
        -h | --help) sed -n '2,/^set /s/^# //p' "${BASH_SOURCE[0]}"; exit ;;
        --dry_run) is_dry=true; continue ;;
        --num_proc | --num_proc=*) is_counted=true ;;
    esac
    command+=("$word")
done
if ! $is_counted; then
    gpus=$(count_gpus)
    if [ "$gpus" -eq 0 ]; then
        echo "launch/multi_gpu.sh: error: no GPU is listed: give the ranks as --num_proc N" >&2
        exit 1
    fi
    command+=(--num_proc "$gpus")
fi

echo "note: the ranks compute on the CPU for now: this version has no GPU path" >&2
if $is_dry; then
    line=$(printf '%q ' "${command[@]}")
    printf '%s\n' "${line% }"
    exit
fi
[ -n "${KGTRAIN_PYTHON:-}" ] || "$root/launch/setup.sh"
exec "${command[@]}"
