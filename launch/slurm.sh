#!/usr/bin/env bash
# `autopar train` on a Slurm allocation, with a rank for each task. From the checkout, which all nodes must see:
#   sbatch --nodes 4 --ntasks-per-node 8 launch/slurm.sh CONFIG [ARGS ...]
# Two minutes before the time limit the job saves and stops. After `scontrol requeue`, it goes on from there.
#SBATCH --job-name autopar
#SBATCH --nodes 2
#SBATCH --exclusive
#SBATCH --signal B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode append
set -euo pipefail
# Slurm runs a copy of this file, so the checkout is found from where the job was submitted.
source "${SLURM_SUBMIT_DIR:?start this script with sbatch}/launch/setup.sh"
set_up

# For a site's own MPI, load its module before sbatch, and set MPI4PY_LIBMPI to its libmpi.so.
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | paste -s -d , -)
# Slurm sets SLURM_NTASKS only if it was asked for. It lists the nodes' tasks as in "8(x3),4".
tasks=${SLURM_TASKS_PER_NODE:-"${SLURM_NTASKS_PER_NODE:-1}(x${SLURM_JOB_NUM_NODES:-1})"}
ranks=${SLURM_NTASKS:-$(($(sed 's/(x/*(/g; s/,/+/g' <<<"$tasks")))}
exec "$venv/bin/python" -P -m autopar train --hosts "$hosts" --ranks "$ranks" \
    --out "runs/slurm-$SLURM_JOB_ID" --resume --max-restarts 3 "$@"
