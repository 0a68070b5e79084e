#!/usr/bin/env bash
# The offline GPU check, as `./run gpu-check [STAGE...]`. See docs/how-to/gpu-check.md.
# shellcheck disable=SC2329  # stages are called by name
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=scripts/dependencies.sh
source "$root/scripts/dependencies.sh"
bundle=${DEEPSHARD_BUNDLE:-$root/gpu-bundle.tar}
work=${DEEPSHARD_BUILD_DIR:-$root/build-gpu-check}
python=${PYTHON:-python3}
limit=${DEEPSHARD_STAGE_SECONDS:-450}
export PATH=$work/build/bin:$work/tools/bin:$PATH

# The upstream archives, as Debian or Ubuntu keep them. The system's own lists stay untouched.
stage_bundle() {
  command -v apt-get >/dev/null || die "the bundle is made on Debian or Ubuntu, with a network"
  local scratch=$work/download
  rm -rf "$scratch"
  mkdir -p "$scratch/lists/partial"
  local lists=("-oDir::State::Lists=$scratch/lists" -oDir::Cache::pkgcache= -oDir::Cache::srcpkgcache=)
  # shellcheck disable=SC2016  # apt fills these in
  apt-get "${lists[@]}" indextargets --no-release-info --format 'deb-src $(REPO_URI) $(RELEASE) $(COMPONENT)' \
    'Identifier: Packages' | grep -E '/(debian|ubuntu)/ ' | sort -u >"$scratch/sources.list"
  local apt=(apt-get "${lists[@]}" "-oDir::Etc::SourceList=$scratch/sources.list" -oDir::Etc::SourceParts=-)
  logged "${apt[@]}" update
  (cd "$scratch" && logged "${apt[@]}" source --download-only cli11 googletest ninja-build nlohmann-json3 openmpi pcre2 \
    rapidjson &&
    tar -cf "$bundle" ./*.orig.tar.?z)
  rm -rf "$scratch"
  say "wrote $bundle, $(du -h "$bundle" | cut -f1)"
}

unpack() {
  mkdir -p "$work/sources/$1"
  tar -xf "$work/sources/$1"_*.orig.tar.?z --strip-components=1 --no-same-owner -C "$work/sources/$1"
}

install_with_cmake() {
  unpack "$1"
  logged cmake -S "$work/sources/$1" -B "$work/sources/$1/build" -DCMAKE_BUILD_TYPE=Release \
    -DCMAKE_INSTALL_PREFIX="$work/tools" -DCMAKE_POLICY_VERSION_MINIMUM=3.5 "${@:2}"
  logged cmake --build "$work/sources/$1/build" --parallel "$(nproc)" --target install
}

# Only what ranks on one host need.
install_mpi() {
  unpack openmpi
  cd "$work/sources/openmpi"
  logged ./configure --prefix="$work/tools" --disable-dlopen --disable-dependency-tracking \
    --disable-mpi-fortran --disable-oshmem --disable-io-romio --disable-io-ompio \
    --without-verbs --without-ucx --without-ofi --without-cuda \
    --with-hwloc=internal --with-libevent=internal --with-pmix=internal \
    --enable-mca-no-build=op-avx CFLAGS=-O0
  logged make --jobs "$(nproc)" install
}

# Side by side, since each spends most of its time on one core, configuring.
stage_tools() {
  [[ -f $bundle ]] || die "$bundle is missing; git ignores it, so copy it here, or make it with ./run gpu-check bundle"
  rm -rf "$work/sources" "$work/tools"
  mkdir -p "$work/sources"
  tar -xf "$bundle" --no-same-owner -C "$work/sources"
  local job jobs=()
  start() {
    "$@" &
    jobs+=($!)
  }
  if [[ ${DEEPSHARD_OWN_MPI:-} == ON ]] || ! command -v mpicxx >/dev/null; then start install_mpi; fi
  # Unlike make, Ninja compiles the library's parts and the tests at the same time.
  start install_with_cmake ninja-build -DBUILD_TESTING=OFF
  start install_with_cmake cli11 -DCLI11_BUILD_{TESTS,EXAMPLES,DOCS}=OFF
  start install_with_cmake nlohmann-json3 -DJSON_BuildTests=OFF
  start install_with_cmake googletest -DBUILD_GMOCK=OFF
  start install_with_cmake pcre2 -DPCRE2_BUILD_{TESTS,PCRE2GREP}=OFF -DPCRE2_SUPPORT_JIT=ON -DPCRE2_STATIC_PIC=ON
  start install_with_cmake rapidjson -DRAPIDJSON_BUILD_{TESTS,EXAMPLES,DOC}=OFF
  for job in "${jobs[@]}"; do wait "$job"; done
  rm -rf "$work/sources"
}

stage_build() {
  local torch
  torch=$("$python" -c 'import torch; print(torch.__path__[0])') ||
    die "$python has no PyTorch; set PYTHON to one that has the CUDA wheel"
  logged cmake -S "$root" -B "$work/build" -G Ninja -DDEEPSHARD_CUDA=ON \
    -DDEEPSHARD_WERROR="${DEEPSHARD_WERROR:-OFF}" "-DCMAKE_PREFIX_PATH=$torch;$work/tools"
  # If the tests fail to compile, the command is still built, for the benchmark.
  ninja -C "$work/build" -j "$(compile_jobs)" -k 0 deepshard_tests
}

has_gpu() {
  local devices
  devices=$(deepshard devices) || die "deepshard does not start; run the stages tools and build first"
  [[ $devices == *cuda:* ]] && return
  if nvidia-smi --list-gpus 2>/dev/null | grep -q '^GPU'; then
    die "this machine has a GPU, but CUDA does not see it; CUDA 13 needs driver 580 or later"
  fi
  return 1
}

# run_tests ON_A_GPU SIMULATED. A test that hangs is ended in time for the others to be reported.
run_tests() {
  local tests=$1
  if ! has_gpu; then
    say "there is no GPU, so this is a rehearsal on the simulated device"
    tests=$2
  fi
  NCCL_DEBUG=${NCCL_DEBUG:-WARN} ctest --test-dir "$work/build" --output-on-failure --no-tests=error \
    --parallel 4 --timeout $((limit * 8 / 10)) --tests-regex "^($tests)\$"
}

stage_nccl() { run_tests 'cuda_kernels|cuda_nccl_on_2|cuda_nccl_deterministic_on_2' simulated_nccl_sharing_on_2; }
stage_test() { run_tests 'cuda_training|cuda_features' simulated; }
stage_ranks() { run_tests 'cuda_(training|features|pinned)_on_2|cuda_nccl_on_4' simulated_sharing_on_2; }

stage_bench() {
  if has_gpu; then
    "$python" "$root/benchmarks/gpu.py" --rounds 2
  else
    say "there is no GPU, so this is a rehearsal with a tiny model on the CPU"
    "$python" "$root/benchmarks/gpu.py" --device cpu --model nano --seq-len 32 --batch 2 --rounds 1 --steps 3
  fi
}

allow_root
if [[ ${1:-} == --in-this-process ]]; then
  "stage_$2"
  exit
fi

(($# > 0)) || set -- tools build nccl bench test ranks
for stage; do
  declare -F "stage_$stage" >/dev/null || die "'$stage' is not a stage: bundle, tools, build, nccl, bench, test or ranks"
done
mkdir -p "$work/logs"
summary=()
status=0
for stage; do
  say "$stage"
  SECONDS=0
  verdict=passed
  # timeout puts the stage in a process group of its own, which Ctrl-C does not reach.
  timeout --kill-after 20 "$limit" "$0" --in-this-process "$stage" </dev/null > >(tee "$work/logs/$stage.log") 2>&1 &
  trap 'kill $!; exit 130' INT TERM
  wait $! || case $? in
    124 | 137) verdict="ran out of time" ;;
    *) verdict=failed ;;
  esac
  [[ $verdict == passed ]] || status=1
  summary+=("$stage $verdict after $SECONDS s")
  say "${summary[-1]}"
  [[ $verdict != ran* ]] || say "DEEPSHARD_STAGE_SECONDS gives it longer, and a build that is run again goes on where it stopped"
done
say "in all, with the output in $work/logs:"
printf '  %s\n' "${summary[@]}" >&2
exit $status
