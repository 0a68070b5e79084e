#!/usr/bin/env bash
# install.sh BUILD_DIR [--fetch], as `./run test-install`. Outside the checkout, builds the example
# projects against the unpacked archive, or with --fetch through FetchContent, and trains with them.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build=$1
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

cached() { sed -n "s/^$1:[A-Z]*=//p" "$build/CMakeCache.txt"; }

# make_project EXAMPLE PREFIX [OPTION...]
make_project() {
  cp -r "$root/examples/$1" "$1"
  cmake -S "$1" -B "$1/build" -G Ninja --log-level=WARNING "-DCMAKE_CXX_COMPILER=$(cached CMAKE_CXX_COMPILER)" \
    "-DCMAKE_PREFIX_PATH=$2" "-DCMAKE_BUILD_RPATH=$(cached CMAKE_BUILD_RPATH)" "${@:3}"
  cmake --build "$1/build" --parallel 2
}

# expect PATTERN COMMAND...
expect() {
  mpirun --oversubscribe -np 2 "${@:2}" | tee output
  grep -q "$1" output || { echo "install.sh: '$1' is not in the output" >&2 && exit 1; }
}

if [[ ${2:-} == --fetch ]]; then
  git init --quiet --bare deepshard.git
  git -C "$root" push --quiet "$scratch/deepshard.git" HEAD:refs/heads/main
  git -C deepshard.git symbolic-ref HEAD refs/heads/main
  make_project embedding "$(cached CMAKE_PREFIX_PATH)" "-DDEEPSHARD_GIT=file://$scratch/deepshard.git" \
    "-DDEEPSHARD_CUDA=$(cached DEEPSHARD_CUDA)"
  expect '2 ranks, loss 0.000' embedding/build/embedding
  exit
fi

cpack --config "$build/CPackConfig.cmake" -B packed
mkdir moved
tar -xf packed/*.tar.gz --strip-components=1 -C moved
if grep -rlF "$root" moved/include moved/lib*/cmake; then
  echo "install.sh: these installed files name the checkout" >&2 && exit 1
fi
if nm -DC --defined-only moved/lib*/libdeepshard.so | grep -E ' deepshard::(checkpoints|comm|config|data|device|kernels|storage|torch_ext|zero)::|::(State|Impl)::'; then
  echo "install.sh: the library exports these private symbols" >&2 && exit 1
fi
ldd moved/bin/deepshard | grep "libdeepshard.*$scratch/moved"

make_project embedding "$scratch/moved"
expect '2 ranks, loss 0.000' embedding/build/embedding
expect 'step 3/3' moved/bin/deepshard train --config "$root/examples/ds_config.json" --model gpt2-nano \
  --data "$root/README.md" --steps 3
make_project plugin "$scratch/moved"
expect 'step 3/3' moved/bin/deepshard train --config plugin/ds_config.json --model plugin/build/libspirals.so --steps 3
