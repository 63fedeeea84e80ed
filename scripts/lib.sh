# shellcheck shell=bash
# What the scripts share. Sourcing it moves to the repository's root.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# By their names in Debian 12 and Ubuntu 24.04.
# shellcheck disable=SC2034
BUILD_PACKAGES=(
  g++ cmake ninja-build pkg-config ccache mold
  libgrpc++-dev protobuf-compiler-grpc grpc-proto libprotobuf-dev protobuf-compiler libabsl-dev
  prometheus-cpp-dev libcivetweb-dev libcurl4-openssl-dev zlib1g-dev
  libgloo-dev libhwy-dev libsqlite3-dev libssl-dev libxxhash-dev libpcre2-dev libutf8proc-dev
  libyaml-cpp-dev nlohmann-json3-dev libcli11-dev libfmt-dev
  libmicrohttpd-dev libsimdjson-dev libjs-dygraphs
)

# shellcheck disable=SC2034
TEST_PACKAGES=(
  libgtest-dev libgmock-dev libbenchmark-dev python3-pytest git openssl
  bubblewrap fortunes fortunes-min rclone
)

# shellcheck disable=SC2034
PACKAGING_PACKAGES=(dpkg-dev file)

say() { printf '==> %s\n' "$*" >&2; }

fail() {
  printf '%s\n' "$*" >&2
  exit 1
}

# Installs those of the packages that are missing.
install_packages() {
  if ! command -v apt-get >/dev/null; then
    say "This is not Debian or Ubuntu, so nothing is installed for you. If the build fails, install"
    say "your system's counterparts of: $*"
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f='${db:Status-Status}\n' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  if ((EUID != 0)); then
    command -v sudo >/dev/null || fail "Ask root to run: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  say "Installing ${missing[*]}"
  "${as_root[@]}" apt-get update -qq || say "Some package lists could not be updated"
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null ||
    fail "Could not install those. Halfstep is built for Debian 12 and Ubuntu 24.04 (with universe)."
}

# A compiler takes up to 1 GiB, which a machine with many cores may not have for each.
compile_jobs() {
  awk -v cores="$(nproc)" \
    '/MemAvailable/ { n = int($2 / 1048576); print (n < 1 ? 1 : (n < cores ? n : cores)) }' /proc/meminfo
}

# Configures build/ with the given CMake flags, and builds it.
build() {
  say "Building"
  # Conda's own protobuf and Abseil would be found first, and do not fit the system's gRPC.
  cmake --preset default --log-level=WARNING "-DCMAKE_IGNORE_PREFIX_PATH=${CONDA_PREFIX:-}" "$@" >/dev/null
  cmake --build --preset default --parallel "$(compile_jobs)"
}

# Makes the Python environment build/NAME from scripts/NAME-requirements.txt, if it is not current.
python_environment() {
  local folder=build/$1 requirements=scripts/$1-requirements.txt
  cmp -s "$requirements" "$folder/requirements.txt" && return
  install_packages python3-venv
  say "Installing $requirements into $folder"
  /usr/bin/python3 -m venv "$folder"
  "$folder/bin/pip" install --quiet --requirement "$requirements"
  cp "$requirements" "$folder/requirements.txt"
}
