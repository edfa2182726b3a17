#!/usr/bin/env bash
# Usage: check_wheel.sh PYTHON WHEEL CONSTRAINTS, with absolute paths to the two files.
# Installs the wheel into an empty environment outside the checkout, and trains and predicts with it.
set -euo pipefail
python=$("$1" -c "import sys; print(sys.executable)")
wheel=$2
constraints=$3
scratch_directory=$(mktemp -d)
trap 'rm -rf "$scratch_directory"' EXIT
cd "$scratch_directory"

# Fails if the command fails, or writes anything but notes to stderr.
run_torchreg() {
  env/bin/torchreg "$@" 2> stderr.txt || { cat stderr.txt >&2; exit 1; }
  if grep -v '^note: ' stderr.txt >&2; then
    echo "error: torchreg $1 wrote the lines above to stderr." >&2
    exit 1
  fi
}

"$python" -m venv env
env/bin/python --version
env/bin/pip install -q -c "$constraints" "$wheel"
printf 'area,rooms\n100,3\n' > new.csv
run_torchreg --version
run_torchreg train --l1 auto --features area rooms
run_torchreg predict logs/demo/version_0 new.csv
