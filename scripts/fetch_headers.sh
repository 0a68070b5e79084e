#!/usr/bin/env bash
# Fetches the headers of four C++ libraries into the dependencies' cache, and prints their prefix. The build of a
# wheel calls it if they are missing. It needs no root, and installs nothing into the system.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=scripts/dependencies.sh
source "$root/scripts/dependencies.sh"

unpack_debian_packages() {
  mkdir -p "$1" && cd "$1"
  logged apt-get download nlohmann-json3-dev libcli11-dev rapidjson-dev libpcre2-dev
  for package in ./*.deb; do dpkg-deb --extract "$package" .; done
}

if conda_tool >/dev/null; then
  install_once headers create_conda_environment "$root/scripts/headers.yml"
  echo "$prefix"
else
  install_once debian-headers unpack_debian_packages "$root/scripts/headers.yml"
  echo "$prefix/usr"
fi
