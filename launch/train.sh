#!/usr/bin/env bash
# Set everything up if need be, then run `autopar train` with these arguments.
set -euo pipefail
source "$(dirname -- "${BASH_SOURCE[0]}")/setup.sh"
if nvidia-smi --list-gpus &>/dev/null; then set_up gpu; else set_up; fi
exec "$venv/bin/python" -P -m autopar train "$@"
