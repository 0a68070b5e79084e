#!/usr/bin/env bash
# The offline GPU check, as `./run gpu-check [STAGE...]`. See docs/gpu-check.md.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=scripts/dependencies.sh
source "$root/scripts/dependencies.sh"
bundle=${DEEPSHARD_BUNDLE:-$root/gpu-bundle.tar}
work=${DEEPSHARD_BUILD_DIR:-$root/build-gpu-check}
python=${PYTHON:-python3}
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
  (cd "$scratch" && logged "${apt[@]}" source --download-only cli11 googletest nlohmann-json3 openmpi pcre2 &&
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
    --enable-mca-no-build=op-avx CFLAGS=-O1
  logged make --jobs "$(nproc)" install
}

stage_tools() {
  [[ -f $bundle ]] || die "$bundle is missing; make it with ./run gpu-check bundle, where there is a network"
  rm -rf "$work/sources" "$work/tools"
  mkdir -p "$work/sources"
  tar -xf "$bundle" --no-same-owner -C "$work/sources"
  install_with_cmake cli11 -DCLI11_BUILD_{TESTS,EXAMPLES,DOCS}=OFF
  install_with_cmake nlohmann-json3 -DJSON_BuildTests=OFF
  install_with_cmake googletest -DBUILD_GMOCK=OFF
  install_with_cmake pcre2 -DPCRE2_BUILD_{TESTS,PCRE2GREP}=OFF -DPCRE2_SUPPORT_JIT=ON -DPCRE2_STATIC_PIC=ON
  if [[ ${DEEPSHARD_OWN_MPI:-} == ON ]] || ! command -v mpicxx >/dev/null; then (install_mpi); fi
  rm -rf "$work/sources"
}

stage_build() {
  local torch
  torch=$("$python" -c 'import torch; print(torch.__path__[0])') ||
    die "$python has no PyTorch; set PYTHON to one that has the CUDA wheel"
  logged cmake -S "$root" -B "$work/build" -DDEEPSHARD_CUDA=ON -DDEEPSHARD_WERROR="${DEEPSHARD_WERROR:-OFF}" \
    "-DCMAKE_PREFIX_PATH=$torch;$work/tools"
  cmake --build "$work/build" --parallel "$(compile_jobs)" --target deepshard_tests >&2
}

has_gpu() {
  local devices
  devices=$(deepshard devices) || die "deepshard does not start"
  [[ $devices == *cuda:* ]] && return
  if nvidia-smi --list-gpus 2>/dev/null | grep -q '^GPU'; then
    die "this machine has a GPU, but CUDA does not see it; CUDA 13 needs driver 580 or later"
  fi
  return 1
}

run_tests() {
  if has_gpu; then
    ctest --test-dir "$work/build" --output-on-failure --parallel 4 --tests-regex "$1"
  else
    say "there is no GPU, so this is a rehearsal on the simulated device"
    ctest --test-dir "$work/build" --output-on-failure --tests-regex "$2"
  fi
}

stage_test() { run_tests '^cuda$' '^simulated$'; }
stage_ranks() { run_tests '^cuda_on_' '^simulated_sharing_on_2$'; }

stage_bench() {
  if has_gpu; then
    "$python" "$root/benchmarks/gpu.py"
  else
    say "there is no GPU, so this is a rehearsal with a tiny model on the CPU"
    "$python" "$root/benchmarks/gpu.py" --device cpu --model gpt2-nano --seq-len 32 --batch 2 --rounds 1 --steps 3
  fi
}

(($# > 0)) || set -- tools build test ranks bench
for stage; do
  declare -F "stage_$stage" >/dev/null || die "'$stage' is not a stage: bundle, tools, build, test, ranks or bench"
done
allow_root
for stage; do
  say "$stage"
  SECONDS=0
  "stage_$stage"
  say "$stage took $SECONDS s"
done
