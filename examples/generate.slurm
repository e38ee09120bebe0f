#!/bin/bash
#SBATCH --array=0-3
#SBATCH --ntasks=64
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@120

# Four jobs fill one dataset. Submit the script again, and each goes on where it stopped.
# Submit it from a shell in which the environment is active.
SAMPLES=${SAMPLES:-25000}
srun --mpi=pmi2 dinokit generate "${PROBLEM:-wells}" --out "${OUT:-runs/wells}" \
    --start $((SLURM_ARRAY_TASK_ID * SAMPLES)) --samples "$SAMPLES"
