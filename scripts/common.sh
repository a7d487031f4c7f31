# shellcheck shell=bash
# What the scripts share: installing what is missing, and building. Each step does nothing when it is done.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
TRIREME_BUILD=$(realpath -m "${TRIREME_BUILD:-$root/build}")
export TRIREME_BUILD
venv=$root/.venv

# Debian and Ubuntu names.
build_packages=(build-essential cmake ninja-build pkg-config ca-certificates libopenmpi-dev openmpi-bin
    libevent-dev libcjson-dev libpcre2-dev libonig-dev libutf8proc-dev libcurl4-openssl-dev libssl-dev
    libhwloc-dev libjpeg-dev libpng-dev libwebp-dev libyaml-dev)
test_packages=(libcmocka-dev libsimde-dev python3-venv iproute2 qemu-user)
lint_packages=(git clang-format clang-tidy shellcheck)

say() {
    printf '==> %s\n' "$*" >&2
}

# install_packages build|test|lint [PACKAGE...]: each level includes those before it.
install_packages() {
    local packages=("${build_packages[@]}" "${@:2}") missing=() package
    [[ $1 == build ]] || packages+=("${test_packages[@]}")
    [[ $1 != lint ]] || packages+=("${lint_packages[@]}")

    if ! command -v apt-get >/dev/null; then
        say "There is no apt here. If the build fails, install your system's versions of: ${packages[*]}"
        return
    fi
    for package in "${packages[@]}"; do
        [[ $(dpkg-query --show --showformat='${db:Status-Status} ' "$package" 2>/dev/null) == installed* ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0

    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
    if ((EUID != 0)); then
        if ! command -v sudo >/dev/null; then
            say "There is no sudo here. Ask an administrator to run: apt-get install ${missing[*]}"
            return 1
        fi
        apt=(sudo "${apt[@]}")
    fi
    say "Installing ${missing[*]}"
    "${apt[@]}" update >&2 || say "Some package lists could not be updated; trying with the others"
    "${apt[@]}" install --yes --no-install-recommends "${missing[@]}" >&2
}

# The copy of the requirements inside the environment records what was installed.
install_python_tools() {
    cmp -s "$root/tests/requirements.txt" "$venv/requirements.txt" && return
    say "Installing the Python test tools in $venv"
    python3 -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --no-compile --requirement "$root/tests/requirements.txt"
    # Only its C++ headers are wanted, to check the CUDA harness's fragment layouts.
    "$venv/bin/python" -m pip install --quiet --no-compile --no-deps nvidia-cutlass==4.2.0.0
    # Only its HTTP client is wanted; see tests/e2e/swift_client.py.
    "$venv/bin/python" -m pip install --quiet --no-compile --no-deps ms-swift==4.6.0
    # The same holds for TRL; see tests/e2e/test_trl.py.
    "$venv/bin/python" -m pip install --quiet --no-compile --no-deps trl==1.20.0
    cp "$root/tests/requirements.txt" "$venv/requirements.txt"
}

# What checks /ui and /metrics. A system that has no such package skips those tests, with a warning.
install_monitoring_tools() {
    command -v apt-get >/dev/null || return 0
    if ! command -v chromium-headless-shell >/dev/null && apt-cache show chromium-headless-shell &>/dev/null; then
        install_packages test chromium-headless-shell fonts-dejavu-core
    fi
    if command -v promtool >/dev/null || [[ -x $venv/bin/promtool ]]; then
        return
    fi
    # Installing the package would start a Prometheus server, so only this program is taken from it.
    local folder
    folder=$(mktemp -d)
    if (cd "$folder" && { apt-get -qq download promtool || apt-get -qq download prometheus; } 2>/dev/null); then
        say "Unpacking promtool in $venv"
        dpkg-deb --fsys-tarfile "$folder"/*.deb | tar -x -C "$venv/bin" --strip-components=3 ./usr/bin/promtool
    fi
    rm -r "$folder"
}

# configure [CMake options]
configure() {
    local extra
    read -ra extra <<<"${TRIREME_CMAKE_OPTIONS:-}"
    if command -v ninja >/dev/null; then
        export CMAKE_GENERATOR=${CMAKE_GENERATOR:-Ninja}
    fi
    cmake -S "$root" -B "$TRIREME_BUILD" --log-level=WARNING "$@" "${extra[@]}" >&2
}

# build [TARGET...]
build() {
    say "Building in $TRIREME_BUILD"
    cmake --build "$TRIREME_BUILD" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" --target "${@:-all}" >&2
}
