# The body of every job. The sbatch script sets enter, batch, cores and resume_by, and sources this file.
#
# All calls to SLURM are made here, outside any container. job.py decides, and the ranks only ever save and exit.

lane=${SLURM_ARRAY_TASK_ID:-0}
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_}${SLURM_ARRAY_TASK_ID:-$SLURM_JOB_ID}
export LARGEBATCH_FIRST_JOB=${LARGEBATCH_FIRST_JOB:-$job} # successors inherit it
unset "${!SLURM_CPU_BIND@}" "${!SRUN_@}"                  # from an allocation in which sbatch was typed

# The ranks get these signals too. The shell must outlive them to see to the resumption.
trap : USR2
trap 'terminated=1' TERM

job_field() { scontrol -o show job "$SLURM_JOB_ID" | grep -oE " $1=[^ ]*" | head -n 1 | cut -d= -f2; }

# Where requeueing is forbidden, a successor waits from the start, since a dead node could not submit one.
if [ "$resume_by" = successor ]; then
    successor=$(
        for name in "${!SLURM_@}"; do [[ $name == SLURM_CONF* ]] || unset "$name"; done
        sbatch --parsable --dependency="afterany:$job" \
            $([[ $job == *_* ]] && echo "--array=$lane") "$0"
    ) || echo "sbatch refused a successor, so this job will not resume by itself" >&2
    successor=${successor%%;*}
    [[ $job != *_* || -z $successor ]] || successor=${successor}_$lane
fi

finish() {
    [ -z "${successor:-}" ] || scancel "$successor"
    exit "$1"
}

# Jobs that wait for this one must now wait for its successor.
hand_over() {
    squeue --me -h -r -t PENDING -o '%i %E' | while read -r other dependency; do
        if [[ $other != "$successor" && $dependency == "afterany:$job"[\(]* ]]; then
            scontrol update JobId="$other" Dependency="afterany:$successor"
        fi
    done
}
[ -z "${successor:-}" ] || hand_over

resume() {
    local state reason
    state=$(job_field JobState) reason=$(job_field Reason)
    echo "stopping to resume: state $state, reason $reason"
    if [ "$resume_by" = requeue ]; then
        # In any other state, SLURM has requeued the job already or the user has cancelled it.
        if [[ $state == RUNNING || $state == TIMEOUT || $reason == TimeLimit ]]; then scontrol requeue "$job"; fi
    fi
    exit 1
}

run=
while :; do
    answer=$("${enter[@]}" largebatch.launch.job "$batch" "$lane" "$LARGEBATCH_FIRST_JOB" "$run" "${terminated:-}")
    read -r action run <<<"${answer##*$'\n'}"
    case $action in
    train)
        srun --kill-on-bad-exit=1 --cpus-per-task="$cores" --export=ALL \
            "${enter[@]}" largebatch.launch.worker "$batch/$run.json"
        ;;
    resume) resume ;;
    done) finish 0 ;;
    failed) finish 1 ;;
    *) [ -z "${terminated:-}" ] && finish 1 || resume ;; # Python failed, and has said why
    esac
done
