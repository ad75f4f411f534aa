#!/bin/bash
# A grid through plain sbatch: jobs/standalone.sh NAME --cluster FILE [OPTIONS]
# The scripts resume, retry and check the network just as those that `largebatch submit` sends.
set -e
scripts=$(mktemp -d sbatch-scripts.XXXX)
largebatch plan "$@" --sbatch "$scripts"
bash "$scripts/submit-all.sh" # or edit the scripts, and sbatch them one by one
