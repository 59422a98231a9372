#!/usr/bin/env bash
# Runs a command beside a real one-node Slurm: one_node_slurm.sh FOLDER COMMAND...
# Needs root, and Debian's slurm-wlm, munge and iproute2. The cluster lives in namespaces of its
# own, with only a loopback interface, so nothing can reach it and its daemons end with the command.
set -euo pipefail

if [ $$ != 1 ]; then
  exec unshare --net --uts --pid --kill-child --mount-proc bash "$0" "$@"
fi
state=$(realpath "$1")
shift
hostname localhost
ip link set lo up
# The resolver answers for IPv4 only where an address besides 127.0.0.1 exists.
ip address add 127.0.0.2/8 dev lo

mkdir -p "$state/controller" "$state/node"
mungekey --create --force --keyfile "$state/munge.key"
export SLURM_CONF="$state/slurm.conf"
cat >"$SLURM_CONF" <<CONF
ClusterName=one
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$state/munge.socket
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/node
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
MailProg=/bin/true
KillWait=15
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4
PartitionName=main Nodes=localhost Default=YES
CONF

munged --force --socket "$state/munge.socket" --key-file "$state/munge.key" \
  --pid-file "$state/munged.pid" --seed-file "$state/munge.seed" --log-file "$state/munged.log" \
  2>"$state/munged.err"
slurmctld -D >"$state/slurmctld.log" 2>&1 &
slurmd -D >"$state/slurmd.log" 2>&1 &
for _ in $(seq 60); do
  if [ "$(sinfo --noheader --format=%t 2>/dev/null)" = idle ]; then
    "$@"
    exit
  fi
  sleep 1
done
tail "$state"/*.log >&2
exit 99
