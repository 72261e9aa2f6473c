#!/usr/bin/env bash
# Submits a Slurm job with one rank in each task.
#   launch/slurm.sh [--nodes N] [--ranks_per_host N] [--sbatch OPTION]... [--dry_run] \
#       DATA --resume RUN [flags of `kgtrain train`]
# --resume starts the run or goes on with it, so a requeued job loses only its last steps.
# --sbatch passes one option on, as in --sbatch --time=4:00:00.
# KGTRAIN_PYTHON names a Python that has kgtrain on every node. The default is .venv's.
# MASTER_ADDR and MASTER_PORT say where the ranks meet, if not at the first node.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

fail() {
    echo "launch/slurm.sh: error: $1" >&2
    exit 1
}

quoted() {
    local line
    line=$(printf '%q ' "$@")
    printf '%s' "${line% }"
}

nodes=1 ranks=1 is_dry=false options=() flags=()
while [ $# -gt 0 ]; do
    case $1 in
        -h | --help) sed -n '2,/^set /s/^# //p' "${BASH_SOURCE[0]}"; exit ;;
        --dry_run) is_dry=true ;;
        --nodes=* | --ranks_per_host=* | --sbatch=*) set -- "${1%%=*}" "${1#*=}" "${@:2}"; continue ;;
        --nodes | --ranks_per_host | --sbatch)
            [ $# -gt 1 ] || fail "$1 needs a value"
            if [ "$1" = --sbatch ]; then
                [[ $2 == -* ]] || fail "--sbatch takes one option, such as --time=4:00:00, not '$2'"
                options+=("$2")
            else
                [[ $2 =~ ^[1-9][0-9]*$ ]] || fail "$1 must be a positive number, not '$2'"
                if [ "$1" = --nodes ]; then nodes=$2; else ranks=$2; fi
            fi
            shift
            ;;
        --num_proc | --num_proc=*) fail "give --ranks_per_host in place of --num_proc" ;;
        *) flags+=("$1") ;;
    esac
    shift
done
[ ${#flags[@]} -gt 0 ] || fail "give DATA --resume RUN, and any flags of kgtrain train"

# Of two values for an option, sbatch takes the later. The signal leaves time to save.
submit=(
    sbatch --job-name=kgtrain "--nodes=$nodes" "--ntasks-per-node=$ranks"
    --requeue --open-mode=append --signal=TERM@120 ${options[@]+"${options[@]}"}
)
rank=("${KGTRAIN_PYTHON:-$root/.venv/bin/python}" -P -m kgtrain train "${flags[@]}")

job() {
    cat <<'JOB'
#!/usr/bin/env bash
set -eu
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR=${MASTER_ADDR:-$first}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
# On scancel, this shell must last until the ranks have saved.
trap : TERM
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    sh -c 'export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS; exec "$@"' rank \
JOB
    printf '    %s\n' "$(quoted "${rank[@]}")"
}

if $is_dry; then
    printf "%s <<'JOB'\n%s\nJOB\n" "$(quoted "${submit[@]}")" "$(job)"
    exit
fi
command -v sbatch >/dev/null || fail "there is no sbatch on PATH"
[ -n "${KGTRAIN_PYTHON:-}" ] || "$root/launch/setup.sh"
exec "${submit[@]}" <<<"$(job)"
