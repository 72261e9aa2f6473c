#!/usr/bin/env bash
# Trains on as many of this host's GPUs as help. dglke_train takes them all, as its steps are for each.
#   launch/multi_gpu.sh [--dry_run] DATA [flags of `kgtrain train`]
#   launch/multi_gpu.sh [--dry_run] dglke_train [flags of `dglke_train`]
# It counts CUDA_VISIBLE_DEVICES, or else what nvidia-smi lists, unless --gpu names the GPUs.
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

command=("${KGTRAIN_PYTHON:-$root/.venv/bin/python}" -P -m)
is_dry=false is_named=false choice=(--gpu)
if [ "${1:-}" = --dry_run ]; then
    is_dry=true
    shift
fi
if [ "${1:-}" = dglke_train ]; then
    command+=(kgtrain.dglke.train)
    shift
else
    command+=(kgtrain train)
    choice=(--choose_gpus --gpu)
fi
for word in "$@"; do
    case $word in
        -h | --help) sed -n '2,/^set /s/^# //p' "${BASH_SOURCE[0]}"; exit ;;
        --dry_run) is_dry=true; continue ;;
        --gpu | --gpu=*) is_named=true ;;
    esac
    command+=("$word")
done
if ! $is_named; then
    gpus=$(count_gpus)
    if [ "$gpus" -eq 0 ]; then
        echo "launch/multi_gpu.sh: error: no GPU is listed: name them with --gpu" >&2
        exit 1
    fi
    command+=("${choice[@]}")
    for ((number = 0; number < gpus; number++)); do command+=("$number"); done
fi

if $is_dry; then
    line=$(printf '%q ' "${command[@]}")
    printf '%s\n' "${line% }"
    exit
fi
[ -n "${KGTRAIN_PYTHON:-}" ] || "$root/launch/setup.sh"
exec "${command[@]}"
