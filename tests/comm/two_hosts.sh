#!/usr/bin/env bash
# two_hosts.sh [--cut-when FILE] MPIRUN ARGS... runs a job on two hosts with 2 ranks each, and prints
# what they sent. The hosts are network namespaces joined by a veth pair, and vanish with this
# process. With --cut-when, the link goes dead once FILE has content. Exits with 77 if it cannot.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

# mpirun calls this in the place of ssh.
if [[ ${1:-} == --enter ]]; then
  shift
  while [[ $1 == -* ]]; do shift; done
  exec nsenter --target "$SECOND_HOST" --net --uts sh -c "${*:2}"
fi

if [[ ${1:-} != --inside ]]; then
  apart=(unshare --user --map-root-user --net --uts --pid --fork --kill-child --mount-proc)
  "${apart[@]}" ip link add one type veth peer name two 2>/dev/null || exit 77
  exec "${apart[@]}" "$0" --inside "$@"
fi
shift
cue=
if [[ $1 == --cut-when ]]; then cue=$2 && shift 2; fi

hostname first
unshare --net --uts sh -c 'hostname second && exec sleep infinity' &
export SECOND_HOST=$!
on_second() { nsenter --target "$SECOND_HOST" --net --uts "$@"; }
until [[ $(on_second hostname) == second ]]; do sleep 0.01; done
ip link add wire type veth peer name wire netns "$SECOND_HOST"
ip -batch - <<<$'link set lo up\naddress add 10.0.0.1/24 dev wire\nlink set wire up'
on_second ip -batch - <<<$'link set lo up\naddress add 10.0.0.2/24 dev wire\nlink set wire up'

if [[ -n $cue ]]; then
  # After its ranks have ended, mpirun waits for the other host until TCP gives up: by default, for
  # 15 minutes, and with this for 13 seconds.
  echo 5 >/proc/sys/net/ipv4/tcp_retries2
  (until [[ -s $cue ]]; do sleep 0.05; done && on_second ip link set wire down) &
fi

export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_btl=self,tcp OMP_NUM_THREADS=1
export OMPI_MCA_plm_rsh_agent="$0 --enter" PRTE_MCA_plm_ssh_agent="$0 --enter"
status=0
"$1" --host 10.0.0.1:2,10.0.0.2:2 -n 4 --bind-to none --mca mpi_yield_when_idle 1 "${@:2}" || status=$?

# MPI is held to TCP, so the kernel counts what it sends within a host too.
sent() { awk -v device="$1:" '$1 == device { sum += $10 } END { printf "%.0f", sum }' /proc/net/dev "/proc/$SECOND_HOST/net/dev"; }
echo "{\"between_hosts\": $(sent wire), \"within_hosts\": $(sent lo)}"
exit $status
