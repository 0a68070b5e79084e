#!/usr/bin/env bash
# wheel.sh PYTHON [CMAKE_OPTION...], as `./run test-wheel`. It builds the wheel as `pip install` does, in a new
# virtual environment that sees PYTHON's PyTorch, and trains with it outside the checkout.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
python=$1
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

"$python" -m venv venv
"$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))' >"$(echo venv/lib/python3*/site-packages)/torch.pth"
# Optimizing would only slow the build.
export SKBUILD_CMAKE_BUILD_TYPE=None CXXFLAGS=-DNDEBUG
CMAKE_ARGS="${*:2}" venv/bin/pip wheel --quiet --no-deps --wheel-dir wheels "$root"
venv/bin/pip install --quiet wheels/deepshard-*.whl
export PATH=$scratch/venv/bin:$PATH GLOO_SOCKET_IFNAME=lo
cp "$root"/examples/python/* .

# expect PATTERN COMMAND...
expect() {
  "${@:2}" | tee output
  grep -q "$1" output || { echo "wheel.sh: '$1' is not in the output" >&2 && exit 1; }
}

expect 'step 60: loss 0.0' deepshard run --ranks 2 train.py --deepspeed_config ds_config.json
expect 'resumed from step 60' mpirun --oversubscribe -np 2 deepshard run train.py --deepspeed_config ds_config.json --steps 70
expect 'equal after 3 steps' deepshard run --ranks 2 "$root/tests/python/jobs/scripts/accelerate_loop.py" model
expect 'exported step 70' deepshard export my-run exported
expect 'step 3/3' deepshard train --ranks 2 --config "$root/examples/ds_config.json" --model gpt2-nano \
  --data "$root/README.md" --steps 3 --no-save
