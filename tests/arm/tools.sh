# shellcheck shell=bash
# Installs what building and running Arm code on x86-64 Debian takes, and points cargo at it.
# Source it from the repository's root. Only the compiler and the emulator go outside target/arm.

LINUX=aarch64-unknown-linux-gnu
ANDROID=aarch64-linux-android
RUST_VERSION=1.93.1
TOOLS=$PWD/target/arm
mkdir -p "$TOOLS"

if ! command -v aarch64-linux-gnu-gcc >/dev/null || ! command -v qemu-aarch64 >/dev/null; then
  as_root=()
  [ "$(id -u)" = 0 ] || as_root=(sudo)
  # An unrelated source that cannot be reached is no reason to stop.
  "${as_root[@]}" apt-get update -qq || true
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
    gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user >/dev/null
fi

# Where rustup cannot add the targets, conda-forge has a whole toolchain with them.
if [ ! -x "$TOOLS/rust/bin/cargo" ] &&
  ! { rustup target add "$LINUX" "$ANDROID" && rustup component add clippy; } >/dev/null 2>&1; then
  if ! command -v micromamba >/dev/null; then
    echo "Rust's standard library for $LINUX and $ANDROID needs rustup or micromamba." >&2
    exit 1
  fi
  micromamba create --quiet --yes --prefix "$TOOLS/rust" --channel conda-forge \
    {rust,rust-std-$LINUX,rust-std-$ANDROID}=$RUST_VERSION
fi
if [ -x "$TOOLS/rust/bin/cargo" ]; then
  PATH=$TOOLS/rust/bin:$PATH
  export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=cc
fi

export CARGO_TARGET_DIR=$TOOLS/build
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
# Clippy for Android links nothing, but a dependency assembles one file. That needs no NDK.
export CC_aarch64_linux_android=aarch64-linux-gnu-gcc AR_aarch64_linux_android=aarch64-linux-gnu-ar
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER=qemu-aarch64
export QEMU_LD_PREFIX=/usr/aarch64-linux-gnu

# Unpacks Debian's arm64 Python into $TOOLS/root. apt works on lists of its own, and installs nothing.
install_python() {
  [ -e "$TOOLS/root/ready" ] && return
  local state=$TOOLS/apt package
  mkdir -p "$state"/{lists,archives}/partial
  touch "$state/status"
  local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
    -o APT::Sandbox::User="$(id -un)" -o Debug::NoLocking=1 -o Dir::State::status="$state/status"
    -o Dir::State::lists="$state/lists" -o Dir::Cache="$state")
  "${apt[@]}" update || true
  "${apt[@]}" install --download-only --no-install-recommends python3 libstdc++6 >/dev/null
  for package in "$state"/archives/*.deb; do
    dpkg -x "$package" "$TOOLS/root"
  done
  # Newer releases keep everything under /usr.
  [ -e "$TOOLS/root/lib" ] || ln -s usr/lib "$TOOLS/root/lib"
  touch "$TOOLS/root/ready"
}
