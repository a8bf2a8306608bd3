#!/usr/bin/env bash
# Set everything up if need be, then run the tests. Arguments go to pytest, with paths from the checkout's root.
set -euo pipefail
source "$(dirname -- "${BASH_SOURCE[0]}")/setup.sh"
set_up dev
cd "$root"
# The tests start hundreds of ranks. Without cached bytecode, each spends a second compiling autopar.
unset PYTHONDONTWRITEBYTECODE
# By file, so that a job which several tests read runs once.
PATH=$venv/bin:$PATH exec "$venv/bin/python" -m pytest --numprocesses 2 --dist loadfile "$@"
