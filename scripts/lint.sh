#!/usr/bin/env bash
# lint.sh BUILD_DIR [--all]. Called by `./run lint`, which puts the linters on PATH.
# shellcheck disable=SC2329  # functions are called through `step`
set -euo pipefail
build_dir=$1
cd "$(dirname "${BASH_SOURCE[0]}")/.."

step() {
  echo "==> $1" >&2
  "$@" || status=1
}

files() {
  local file
  git ls-files --cached --others --exclude-standard -- "$@" | while read -r file; do
    [[ ! -f $file ]] || echo "$file"
  done
}

# What has changed since the upstream branch, or else in the last commit, and what is not committed.
changed_files() {
  local base=${LINT_BASE:-$(git merge-base HEAD '@{upstream}' 2>/dev/null || git rev-parse HEAD)}
  [[ $base != "$(git rev-parse HEAD)" ]] || base=HEAD~1
  git diff --name-only "$base" -- 2>/dev/null || files
  git ls-files --others --exclude-standard
}

# The build compiles each folder as one unit, and so does clang-tidy.
units() {
  local unit source folder changed
  changed=$(changed_files)
  grep -qx .clang-tidy <<<"$changed" && all=--all
  sed -n 's/^ *"file": "\(.*\.c[px][px]\)",\?$/\1/p' "$build_dir/compile_commands.json" |
    grep -v cmake_pch | sort -u | while read -r unit; do
    source=$unit
    [[ $unit != *.cxx ]] || source=$(sed -n '/^#include/ { s/.*"\(.*\)"/\1/p; q }' "$unit")
    folder=$(realpath --relative-to=. "$source" | grep -oE '^(tests/)?[^/]+')
    if [[ $all == --all ]] || grep -qE "^$folder/.*\.(h|cpp)$" <<<"$changed"; then echo "$unit"; fi
  done
}

# The conda compiler finds its environment's headers unasked, so the build does not name them.
tidy() {
  local dependencies database=$build_dir chosen
  dependencies=$(<"$build_dir/dependencies.txt")
  chosen=$(units)
  [[ -n $chosen ]] || return 0
  local flags=(-pthread "-idirafter$dependencies/include")
  # Only conda's linters come with the compiler that precompiles headers for clang-tidy.
  if [[ $DEEPSHARD_ROUTE == conda ]]; then
    database=$build_dir/tidy
    python3 scripts/tidy_database.py "$build_dir" "$database" "${flags[@]}" --no-default-config \
      "--gcc-toolchain=$dependencies" "--sysroot=$("$dependencies/bin/g++" -print-sysroot)" || return
  fi
  xargs -d '\n' -n 1 -P "${JOBS:-2}" \
    clang-tidy --quiet -p "$database" "${flags[@]/#/--extra-arg=}" --config-file=.clang-tidy <<<"$chosen"
}

# A folder includes only itself and those before it in DEEPSHARD_FOLDERS.
layering() {
  local folder folders clean=0
  read -ra folders <<<"$(tr '\n' ' ' <CMakeLists.txt | sed 's/.*set(DEEPSHARD_FOLDERS \([^)]*\)).*/\1/')"
  while ((${#folders[@]} > 1)); do
    folder=${folders[0]}
    folders=("${folders[@]:1}")
    ! grep -rnE "#include <deepshard/($(IFS='|' && echo "${folders[*]}"))/" "$folder" || clean=1
  done
  return "$clean"
}

# Only torch_ext/ and the Python binding may use LibTorch's internals. The tests' simulated device is a back end of its own.
internals() {
  ! files '*.h' '*.cpp' '*.cu' ':!torch_ext' ':!python' ':!tests' |
    xargs grep -nE 'unsafeGet|_unsafe_get|c10::impl|(Tensor|Storage)Impl|DispatchKey|torch::Library|torch/csrc/|DebugInfo'
}

all=${2:-}
[[ $all == "" || $all == --all ]] || { echo "Usage: ./run lint [--all]" >&2 && exit 2; }
status=0
mapfile -t cpp < <(files '*.h' '*.cpp' '*.cu')
mapfile -t shell < <(files '*.sh' '*.sbatch' run .ci/run)
step clang-format --dry-run --Werror "${cpp[@]}"
step layering
step internals
step shellcheck --external-sources "${shell[@]}"
step ruff check --quiet
step mypy
step tidy
exit $status
