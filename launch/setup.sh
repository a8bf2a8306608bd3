# Sourced by the other scripts. Sets $root and $venv, and sees that $venv holds autopar, MPI and the tools.
#   AUTOPAR_VENV  where the virtual environment goes (default: .venv in the checkout)
#   PYTHON        the interpreter that makes it (default: the first on PATH that is new enough)

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd -P)
venv=${AUTOPAR_VENV:-$root/.venv}
[[ $venv == /* ]] || venv=$PWD/$venv

find_python() {
    local candidates=(python3 python python3.{14,13,12,11}) candidate
    [[ -z ${PYTHON:-} ]] || candidates=("$PYTHON")
    for candidate in "${candidates[@]}"; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "autopar needs Python 3.11 or later (tried: ${candidates[*]}). Install it, or set PYTHON to it." >&2
    return 1
}

# What the environment was made from. It is written last, so an interrupted set-up leaves none.
fingerprint() {
    printf '%s\n' "$root" "$venv"
    cat "$root/pyproject.toml"
}

if [[ ! -x $venv/bin/python || $(fingerprint) != "$(cat "$venv/autopar-ready" 2>/dev/null)" ]]; then
    python=$(find_python)
    echo "Setting up $venv (once)" >&2
    rm -f "$venv/autopar-ready"
    "$python" -m venv "$venv" >&2
    # Reinstalling mends a package that an interrupted pip left half written.
    [[ ! -e $venv/autopar-installing ]] || mend=--force-reinstall
    touch "$venv/autopar-installing"
    (cd "$root" && "$venv/bin/python" -m pip install --quiet --disable-pip-version-check ${mend:-} -e '.[dev]') >&2
    rm "$venv/autopar-installing"
    fingerprint >"$venv/autopar-ready"
fi
