#!/usr/bin/env bash
# Set everything up if need be, then run `autopar train` with these arguments.
set -euo pipefail
source "$(dirname -- "${BASH_SOURCE[0]}")/setup.sh"
set_up
exec "$venv/bin/python" -P -m autopar train "$@"
