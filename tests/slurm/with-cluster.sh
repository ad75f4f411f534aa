#!/bin/bash
# Run a command while a private SLURM cluster is up: with-cluster.sh COMMAND...
set -euo pipefail
cluster=$(dirname "$0")/cluster.sh
folder=$(mktemp -d /tmp/largebatch-slurm.XXXXXX)
trap '"$cluster" down "$folder"; rm -rf "$folder"' EXIT
settings=$(GRACE=20 KILLWAIT=10 CPUS=16 MEM=32000 "$cluster" up "$folder")
eval "$settings"
export LARGEBATCH_TEST_CLUSTER=$folder
"$@"
