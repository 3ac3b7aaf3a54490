#!/usr/bin/env bash
# A sweep on a real one-node Slurm on loopback, with a requeue and a time-limit signal in the middle of it.
# It needs root, `make test` before it, and `apt install slurm-wlm munge`. It leaves nothing running.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
chmod 755 "$scratch"
trap 'scancel --me || true; kill $(jobs -p) 2>/dev/null; wait; rm -rf "$scratch"' EXIT
cd "$scratch"
mkdir state spool

export SLURM_CONF=$scratch/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket=$scratch/munge.socket,cred_expire=5
StateSaveLocation=$scratch/state
SlurmdSpoolDir=$scratch/spool
SlurmctldPidFile=$scratch/slurmctld.pid
SlurmdPidFile=$scratch/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1
KillWait=5
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
PartitionName=main Nodes=ALL Default=YES
CONF
mungekey --create --keyfile munge.key
munged --foreground --force --key-file "$scratch/munge.key" --socket "$scratch/munge.socket" \
    --pid-file "$scratch/munge.pid" --seed-file "$scratch/munge.seed" 2>munge.log &
sleep 1
slurmctld -D 2>slurmctld.log &
slurmd -D 2>slurmd.log &

wait_until() {
    for _ in $(seq 600); do eval "$1" && return; sleep 0.2; done
    echo "timed out waiting for: $1" && tail ./*.log "my runs"/logs/*.log "my runs"/logs/slurm/*.err && exit 1
}
wait_until 'sinfo -h 2>/dev/null | grep -q idle'

"$root/.venv/bin/python" "$root/sweep.py" --scripts a2c --seeds 1 2 --out "my runs" --slurm time=10 \
    -- --env-id CartPole-v1 --total-timesteps 307200 &
sweep=$!
wait_until '[ "$(find . -name metrics.jsonl -size +1k | wc -l)" = 2 ]'
array=$(squeue -h -o %F | head -n 1)
scontrol requeue "${array}_0"       # what a pre-emption does
scancel --signal=USR2 "${array}_1"  # what Slurm sends near the time limit
wait "$sweep"

for log in "my runs"/logs/*.log; do
    grep -q '^stopped at step' "$log"
    [ "$(grep -c '^run directory' "$log")" = 2 ]
done
for metrics in "my runs"/*/metrics.jsonl; do
    diff <(grep -o '"global_step": [0-9]*' "$metrics" | cut -d ' ' -f 2) <(seq 768 768 307200; echo 307200)
done
echo "both runs were stopped, requeued and completed, with no row twice"
