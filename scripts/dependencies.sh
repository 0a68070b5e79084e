# shellcheck shell=bash
# Installs dependencies into a cache outside the repository, and puts them on PATH.
# Sourced by ./run, which sets $root and reads $dependencies and $cmake_options.
# shellcheck disable=SC2034,SC2154

cache=${DEEPSHARD_DEPENDENCIES:-${XDG_CACHE_HOME:-$HOME/.cache}/deepshard}

say() { echo "==> $*" >&2; }

die() {
  echo "run: $*" >&2
  exit 1
}

# Runs a command, and shows its output only if it fails.
logged() {
  local output
  output=$("$@" 2>&1) || die "$(printf '%s failed:\n%s' "$1" "$output")"
}

# One compiler per core, but each needs about 2 GB.
compile_jobs() {
  awk -v cores="$(nproc)" '/MemAvailable/ { n = int($2 / 2e6); print n < 1 ? 1 : n < cores ? n : cores }' /proc/meminfo
}

allow_root() { ((EUID != 0)) || export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1; }

conda_tool() { command -v micromamba || command -v mamba || command -v conda; }

# Where there is a GPU, it asks once, and keeps the answer.
wants_cuda() {
  local answer=$cache/wants-cuda reply
  nvidia-smi --list-gpus 2>/dev/null | grep -q '^GPU' || return 1
  if [[ ! -f $answer && -t 0 && -t 2 ]]; then
    read -r -p "This machine has a GPU. Build for it? That downloads about 3 GB. [Y/n] " reply
    mkdir -p "$cache"
    if [[ $reply == [nN]* ]]; then echo no; else echo yes; fi >"$answer"
  fi
  [[ -f $answer ]] || say "this machine has a GPU; set DEEPSHARD_ROUTE=cuda to build for it"
  grep -qsx yes "$answer"
}

route() {
  case ${DEEPSHARD_ROUTE:-} in
    conda) conda_tool >/dev/null || die "DEEPSHARD_ROUTE=conda needs micromamba, mamba or conda on PATH" ;;
    system | cuda) ;;
    "")
      DEEPSHARD_ROUTE=system
      if wants_cuda; then DEEPSHARD_ROUTE=cuda; elif conda_tool >/dev/null; then DEEPSHARD_ROUTE=conda; fi
      ;;
    *) die "DEEPSHARD_ROUTE is '$DEEPSHARD_ROUTE', but must be conda, system or cuda" ;;
  esac
}

# install_once NAME INSTALLER FILE... runs `INSTALLER PREFIX FILE...` and sets $prefix. The folder
# is named after the files' contents, so a change of versions installs afresh.
install_once() {
  local name=$1 installer=$2
  shift 2
  prefix=$cache/$name-$(cat "$@" | sha256sum | cut -c1-12)
  [[ -f $prefix/.complete ]] && return
  mkdir -p "$cache"
  (
    flock 9
    [[ -f $prefix/.complete ]] && exit
    say "installing $name into $prefix"
    rm -rf "$prefix"
    "$installer" "$prefix" "$@" >&2
    touch "$prefix/.complete"
  ) 9>"$prefix.lock"
}

create_conda_environment() { logged "$(conda_tool)" env create --yes --prefix "$1" --file "$2"; }

install_system_packages() {
  command -v apt-get >/dev/null ||
    die "the $DEEPSHARD_ROUTE route needs Debian's apt-get; docs/how-to/install.md has the other ways to build"
  local package missing=() sudo=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  ((EUID == 0)) || sudo=(sudo)
  say "installing with apt-get: ${missing[*]}"
  logged "${sudo[@]}" apt-get update
  logged "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends "${missing[@]}"
}

create_python_environment() {
  install_system_packages python3-venv
  /usr/bin/python3 -m venv "$1"
  logged "$1/bin/pip" install --requirement "$2" "${@:3}"
}

# Of the wheel's several gigabytes of CUDA dependencies, the CPU libraries need only those listed.
unpack_libtorch() { create_python_environment "$1" "$2" --no-deps --no-compile; }

# NVIDIA's wheels unpack into a whole toolkit, but for the folder's name that nvcc looks for.
unpack_cuda() {
  create_python_environment "$1" "$2" --requirement "$3" --no-deps --no-compile --no-cache-dir
  ln -s lib "$(echo "$1"/lib/python3*/site-packages/nvidia/cu13)/lib64"
}

use_build_dependencies() {
  route
  if [[ $DEEPSHARD_ROUTE == conda ]]; then
    install_once conda create_conda_environment "$root/environment.yml"
    export PATH=$prefix/bin:$PATH
    cmake_options=("-DCMAKE_PREFIX_PATH=$prefix" "-DCMAKE_CXX_COMPILER=$prefix/bin/g++"
      "-DCMAKE_BUILD_RPATH=$prefix/lib")
  else
    local packages
    mapfile -t packages <"$root/scripts/debian-packages.txt"
    install_system_packages "${packages[@]}"
    if [[ $DEEPSHARD_ROUTE == cuda ]]; then
      install_once cuda unpack_cuda "$root"/scripts/{libtorch,cuda}-wheels.txt
      cmake_options=(-DDEEPSHARD_CUDA=ON "-DCMAKE_CUDA_COMPILER=$(echo "$prefix"/lib/python3*/site-packages/nvidia/cu13/bin/nvcc)")
    else
      install_once libtorch unpack_libtorch "$root/scripts/libtorch-wheels.txt"
      cmake_options=(-DDEEPSHARD_CUDA=OFF)
    fi
    cmake_options+=("-DCMAKE_PREFIX_PATH=$(echo "$prefix"/lib/python3*/site-packages/torch)")
  fi
  dependencies=$prefix
  allow_root
}

install_prepare() {
  if [[ $DEEPSHARD_ROUTE == conda ]]; then
    create_conda_environment "$1" "$root/scripts/python.yml"
    logged "$1/bin/python" -m pip install --requirement "$2"
  else
    create_python_environment "$1" "$2"
  fi
}

# link_python BUILD_DIR gives that build the Python of `deepshard prepare`, unless the user names one.
link_python() {
  [[ -z ${DEEPSHARD_PYTHON:-} ]] || return 0
  install_once prepare install_prepare "$root/prepare/requirements.txt"
  mkdir -p "$1/share/deepshard"
  ln -sfn "$prefix" "$1/share/deepshard/python"
}

install_python_tests() {
  if [[ $DEEPSHARD_ROUTE == conda ]]; then
    create_conda_environment "$1" "$2"
    logged "$1/bin/python" -m pip install --requirement "$3"
  else
    install_system_packages python3-dev
    create_python_environment "$1" "$3" "$(grep '^torch==' "$2")"
  fi
}

# Sets $test_python to a Python with the PyTorch of the build's LibTorch, and with Transformers.
use_python_tests() {
  route
  local torch=$root/scripts/libtorch-wheels.txt
  [[ $DEEPSHARD_ROUTE != conda ]] || torch=$root/tests/python/environment.yml
  install_once python-tests install_python_tests "$torch" "$root/tests/python/requirements.txt"
  test_python=$prefix/bin/python
}

use_linters() {
  if [[ $DEEPSHARD_ROUTE == conda ]]; then
    install_once linters create_conda_environment "$root/scripts/linters.yml"
  else
    install_once linters create_python_environment "$root/scripts/linters.txt"
  fi
  export PATH=$prefix/bin:$PATH
}

install_peers() {
  if conda_tool >/dev/null; then
    create_conda_environment "$1" "$2"
    DS_ACCELERATOR=cpu logged "$1/bin/python" -m pip install --no-build-isolation --requirement "$3"
  else
    die "the peers come from conda-forge: put micromamba on PATH, or set PEER_PYTHON (docs/design/performance.md)"
  fi
}

use_peers() {
  [[ -z ${PEER_PYTHON:-} ]] || return 0
  install_once peers install_peers "$root/benchmarks/peers/environment.yml" "$root/benchmarks/peers/requirements.txt"
  export PEER_PYTHON=$prefix/bin/python
  # DeepSpeed compiles its operators on first use. Last, so that the build's own tools win.
  export PATH=$PATH:$prefix/bin
}
