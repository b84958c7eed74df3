#!/bin/sh
# Installs the programs that tests/wide starts, each only if it is missing: Open MPI and nginx
# from Debian, for the whole system, and SeaweedFS from conda-forge, into .programs.
# Pythons that neither PATH nor pyenv has come from conda-forge too, into build/pythons.
# With --check it installs nothing, and fails if any is missing.
set -eu
cd "$(dirname "$0")/.."
PATH="$PATH:/usr/sbin:$PWD/.programs/bin"

has() { command -v "$1" >/dev/null; }
fail() { echo "$0: $*" >&2; exit 1; }
as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }

# pyenv puts a shim on PATH even for a version that is not selected, so each candidate is run.
has_python() {
    for python in "python$1" "build/pythons/$1/bin/python" \
        "$(pyenv root 2>/dev/null || true)/versions/$1".*/bin/python; do
        if "$python" -V >/dev/null 2>&1; then return; fi
    done
    return 1
}
pythons=
for version in 3.11 3.12 3.13 3.14; do
    has_python $version || pythons="$pythons $version"
done

# nginx's package starts a server on port 80 unless this policy forbids it.
policy=/usr/sbin/policy-rc.d
forbid_services() {
    if [ ! -e $policy ]; then
        trap 'as_root rm -f $policy' EXIT
        trap 'exit 1' HUP INT TERM
        printf '#!/bin/sh\nexit 101\n' | as_root tee $policy >/dev/null
        as_root chmod +x $policy
    fi
    $policy nginx start && verdict=0 || verdict=$?
    [ $verdict = 101 ] || fail "$policy would let nginx start as a service; install nginx yourself"
}

if [ $# != 0 ]; then
    [ "$*" = --check ] || fail "the only option is --check"
    missing=
    has mpirun || missing="$missing, Open MPI (Debian's openmpi-bin)"
    has nginx || missing="$missing, nginx (Debian's nginx)"
    has weed || missing="$missing, SeaweedFS (conda-forge's seaweedfs)"
    for version in $pythons; do missing="$missing, Python $version"; done
    [ -z "$missing" ] || fail "tests/wide needs${missing#,}. To install, run $0"
    exit
fi

packages=
has mpirun || packages="$packages openmpi-bin"
has nginx || packages="$packages nginx"
if [ -n "$packages" ]; then
    has apt-get || fail "there is no apt-get; install your system's equivalent of:$packages"
    case $packages in *nginx) forbid_services ;; esac
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq --yes --no-install-recommends $packages
    # The package also enables its service for the next boot.
    case $packages in *nginx) as_root update-rc.d nginx disable ;; esac
fi

if ! has weed; then
    has micromamba || fail "install micromamba, or put SeaweedFS's weed on PATH"
    micromamba create --yes --quiet --prefix "$PWD/.programs" \
        --override-channels --channel conda-forge seaweedfs
fi

for version in $pythons; do
    has micromamba || fail "install micromamba, or put python$version on PATH"
    micromamba create --yes --quiet --prefix "$PWD/build/pythons/$version" \
        --override-channels --channel conda-forge "python=$version"
done
