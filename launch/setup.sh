#!/usr/bin/env bash
# Installs this checkout into .venv, which it creates if need be.
#   launch/setup.sh [EXTRAS]     such as: cuda   or: tpu,gcs
# PYTHON names the interpreter to use: 3.11.4 to 3.14.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

if ! "$root/.venv/bin/python" -m pip --version >/dev/null 2>&1; then
  python=${PYTHON:-python3}
  if ! "$python" -c 'import sys; sys.exit(not (3, 11, 4) <= sys.version_info < (3, 15))'; then
    echo "error: mitjax needs Python 3.11.4 to 3.14, and $python is not. Name another: PYTHON=python3.12" >&2
    exit 2
  fi
  "$python" -m venv "$root/.venv"
fi
echo "Installing mitjax into $root/.venv" >&2
"$root/.venv/bin/python" -m pip install --quiet --editable "$root${1:+[$1]}" >&2
