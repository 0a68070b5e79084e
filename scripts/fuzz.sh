#!/usr/bin/env bash
# fuzz.sh BUILD_DIR DEPENDENCIES SECONDS. Called by `./run fuzz`, which puts clang++ on PATH.
set -euo pipefail
build_dir=$1 dependencies=$2 seconds=$3
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
mkdir -p "$build_dir"/fuzz/{config,safetensors}
cd "$build_dir/fuzz"

flags=(-std=c++20 -O1 -gline-tables-only -fno-sanitize-recover=all "-I$build_dir/include"
  -idirafter "$dependencies/include" -DFMT_HEADER_ONLY)
unit() { printf '#include "%s"\n' "$@"; }
compile() { clang++ "${flags[@]}" -fsanitize=fuzzer-no-link,address,undefined -c "$1.cpp"; }
link() { clang++ -fsanitize=fuzzer,address,undefined "$@"; }

unit "$root"/{common,config_schemas,config_schemas/parsing}/*.cpp >schemas.cpp
unit "$root/tests/fuzz/config.cpp" >config.cpp
unit "$root"/storage/{safetensors,mapped_file}.cpp "$root/tests/fuzz/safetensors.cpp" >safetensors.cpp
compile schemas &
compile config
compile safetensors
wait $!
link config.o schemas.o -o fuzz_config
link safetensors.o schemas.o -o fuzz_safetensors "-L$dependencies/lib" "-Wl,-rpath,$dependencies/lib" \
  "-Wl,--allow-shlib-undefined" -ltorch_cpu -lc10

for file in "$root"/examples/*.json "$root"/examples/*/*.json "$root"/tests/reference/cases/*/ds_config.json; do
  cp "$file" "config/$(cksum <"$file" | cut -d' ' -f1)"
done
header='{"a":{"dtype":"F32","shape":[1,2],"data_offsets":[0,8]},"b":{"dtype":"U8","shape":[],"data_offsets":[8,9]}}'
printf '%b\0\0\0\0\0\0\0%s123456789' "\\x$(printf %x ${#header})" "$header" >safetensors/seed
for target in config safetensors; do
  "./fuzz_$target" "$target" -max_total_time="$seconds" -max_len=4096 -timeout=10 -verbosity=0 -print_final_stats=1
done
