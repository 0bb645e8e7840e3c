#!/usr/bin/env bash
# Usage: tools/with_stack.sh current|hardware|newest [--mpi | --libraries] COMMAND...
# Runs COMMAND in that stack's environment, which is made on first use and kept outside the checkout.
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
home=${XDG_CACHE_HOME:-$HOME/.cache}/pytorch-lightning-ipu
stack=${1:-}
case $stack in
  current | newest) version=3.11 ;;
  hardware) version=3.8 ;;
  *) echo "Unknown stack '$stack'. Use current, hardware or newest." >&2 && exit 2 ;;
esac
shift

from_conda_forge() { # FOLDER PACKAGE
  local tool
  tool=$(command -v micromamba || command -v mamba || command -v conda) || {
    echo "$2 was not found. Install it, or install micromamba so that it can come from conda-forge." >&2
    return 1
  }
  [ -d "$1/bin" ] || "$tool" create --yes --quiet --prefix "$1" --override-channels --channel conda-forge "$2" >&2
}

find_python() {
  local candidate
  # A pyenv shim is on PATH even where it does not run, so each candidate is tried.
  for candidate in "python$version" "$(pyenv root 2>/dev/null)/versions/$version".*/bin/python; do
    if "$candidate" -c 'import ensurepip, venv' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  from_conda_forge "$home/python$version" "python=$version" && echo "$home/python$version/bin/python"
}

provide_mpi() {
  PATH=$PATH:$home/openmpi/bin
  command -v mpirun >/dev/null && return
  if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    apt-get update -qq >&2 && apt-get install -y -qq openmpi-bin >&2
  else
    from_conda_forge "$home/openmpi" openmpi
  fi
}

# In an environment on top of the stack's: Lightning imports some of them if it can, which would slow every test.
provide_libraries() {
  local list=$checkout/requirements/libraries-$stack.txt packages=lib/python$version/site-packages below=$environment
  environment=$below-libraries
  stamp=$stamp$(cksum <"$list")
  [ "$(cat "$environment/stamp" 2>/dev/null)" = "$stamp" ] && return
  echo "Installing the libraries into $environment" >&2
  "$below/bin/python" -m venv --without-pip "$environment"
  echo "import site; site.addsitedir('$below/$packages')" >"$environment/$packages/stack.pth"
  "$environment/bin/python" -m pip install --quiet -r "$checkout/requirements/$stack.txt" -r "$list" >&2
  echo "$stamp" >"$environment/stamp"
}

environment=$home/$stack
lists=("$checkout/requirements/$stack.txt" "$checkout/requirements/test.txt")
[ "$stack" = newest ] || lists+=("$checkout/requirements/pins-$stack.txt")
stamp=$(cat "${lists[@]}" "$checkout/setup.py" | cksum)$checkout
if [ "$stack" = newest ] || [ "$(cat "$environment/stamp" 2>/dev/null)" != "$stamp" ]; then
  mkdir -p "$home"
  if [ ! -x "$environment/bin/pip" ]; then
    python=$(find_python)
    "$python" -m venv "$environment"
  fi
  echo "Installing the $stack stack into $environment" >&2
  [ "$stack" = newest ] && versions=(--upgrade) || versions=(--constraint "$checkout/requirements/pins-$stack.txt")
  install=("$environment/bin/python" -m pip install --quiet "${versions[@]}")
  "${install[@]}" pip setuptools wheel >&2
  # An isolated build would take the newest setuptools.
  "${install[@]}" --no-build-isolation -r "$checkout/requirements/$stack.txt" -e "$checkout" >&2
  echo "$stamp" >"$environment/stamp"
fi

if [ "${1:-}" = --mpi ]; then
  provide_mpi
  shift
elif [ "${1:-}" = --libraries ]; then
  provide_libraries
  shift
fi
PATH=$environment/bin:$PATH exec "$@"
