#!/usr/bin/env bash
# Submits a Slurm job with one rank in each task.
#   launch/slurm.sh [--nodes N] [--ranks_per_host N] [--sbatch OPTION]... [--dry_run] \
#       DATA --resume RUN [flags of `kgtrain train`]
# --resume starts the run or goes on with it, so a requeued job loses only its last steps.
# --sbatch passes one option on, as in --sbatch --time=4:00:00.
# With --gpu, or an option that asks for GPUs by node, each GPU gets a rank.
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

nodes=1 ranks='' is_dry=false options=() flags=()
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

# What kgtrain's flags will use, and what the options already ask for.
gpus=0 highest=-1 threads=1 is_named=false is_mixed=false flag=''
for word in "${flags[@]}"; do
    case $word in
        --*) flag=${word%%=*} value=${word#"${word%%=*}"}; value=${value#=} ;;
        -[a-z]*) flag='' value='' ;;
        *) value=$word ;;
    esac
    [ "$flag" != --gpu ] || is_named=true
    [ "$flag" != --mix_cpu_gpu ] || is_mixed=true
    [[ $value =~ ^(0|[1-9][0-9]*)$ ]] || continue
    case $flag in
        --gpu) gpus=$((gpus + 1)) highest=$((value > highest ? value : highest)) ;;
        --num_thread) threads=$value flag='' ;;
    esac
done
by_node=0 has_gpus=false has_cpus=false
for option in ${options[@]+"${options[@]}"}; do
    case $option in
        --gpus-per-task*) fail "a node's ranks must see all its GPUs: give --gpus-per-node" ;;
        --gpus* | -G* | --gres=*gpu*) has_gpus=true ;;
        --cpus-per-* | -c* | --exclusive*) has_cpus=true ;;
    esac
    if [[ $option =~ ^(--gpus-per-node=|--gres=(.*,)?gpu:)([^:,]+:)?([1-9][0-9]*)(,|$) ]]; then
        by_node=${BASH_REMATCH[4]}
    fi
done
if ! $is_named && [ "$by_node" -gt 0 ]; then
    flags+=(--gpu)
    for ((; gpus < by_node; gpus++)); do flags+=("$gpus"); done
fi
# A job that is bound to fail, or to waste its GPUs, should not wait in the queue first.
! $has_gpus || $is_named || [ "$gpus" -gt 0 ] || fail "name each node's GPUs, as in --gpu 0 1"
[ "$by_node" = 0 ] || [ "$highest" -lt "$by_node" ] || fail "a node has no GPU $highest in this job"
if $is_mixed && [ "$gpus" -gt 0 ]; then
    [ "$nodes ${ranks:=1}" = "1 1" ] || fail "--mix_cpu_gpu is for one task on one node"
fi
: "${ranks:=$((gpus ? gpus : 1))}"
[ "$gpus" = 0 ] || [ "$ranks" -le "$gpus" ] || fail "each of a node's $ranks ranks needs a GPU"
resources=("--nodes=$nodes" "--ntasks-per-node=$ranks")
$has_gpus || [ "$gpus" = 0 ] || resources+=("--gres=gpu:$((highest + 1))")
# Beside a GPU, the threads of NCCL and gloo need cores too.
cpus=$((threads + (gpus ? 3 : 0)))
[ "$nodes $ranks" != "1 1" ] || cpus=$((cpus * (gpus ? gpus : 1)))  # a lone task starts the workers
$has_cpus || [ "$cpus" = 1 ] || resources+=("--cpus-per-task=$cpus")

# Of two values for an option, sbatch takes the later. The signal leaves time to save.
submit=(
    sbatch --job-name=kgtrain "${resources[@]}"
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
export LOCAL_WORLD_SIZE=$SLURM_NTASKS_PER_NODE
# srun may not inherit that count. Without one, a node's ranks share all the cores of the job there.
cores=${SLURM_CPUS_PER_TASK:+--cpus-per-task=$SLURM_CPUS_PER_TASK}
srun "${cores:---cpu-bind=none}" \
    sh -c 'export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS; exec "$@"' rank \
JOB
    printf '    %s\n' "$(quoted "${rank[@]}")"
}

if $is_dry; then
    printf "%s <<'JOB'\n%s\nJOB\n" "$(quoted "${submit[@]}")" "$(job)"
    exit
fi
command -v sbatch >/dev/null || fail "there is no sbatch on PATH"
gpu=
[ "$gpus" = 0 ] || gpu=--gpu
[ -n "${KGTRAIN_PYTHON:-}" ] || "$root/launch/setup.sh" $gpu
exec "${submit[@]}" <<<"$(job)"
