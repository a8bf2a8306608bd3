# Sourced by the other scripts: sets $root and $venv, and defines set_up.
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

# What an environment was made from. Its stamp is written last, so an interrupted set-up leaves none.
fingerprint() {
    printf '%s\n' "$root" "$venv"
    cat "$root/pyproject.toml"
}

is_ready() {
    [[ -x $venv/bin/python && $(fingerprint) == "$(cat "$1" 2>/dev/null)" ]]
}

# set_up [EXTRA]: see that $venv holds autopar with its MPI, and that extra of pyproject.toml.
set_up() (
    local stamp=$venv/autopar-ready${1:+-$1} flags=(--quiet --disable-pip-version-check) python
    if is_ready "$stamp"; then return; fi
    python=$(find_python)
    mkdir -p "$venv"
    exec 9>"$venv/autopar-lock" >&2
    if command -v flock >/dev/null; then flock 9; fi # jobs that start together take turns
    if is_ready "$stamp"; then return; fi

    echo "Setting up $venv. Later runs skip this."
    rm -f "$venv"/autopar-ready*
    # Reinstalling mends a package that an interrupted pip left half written.
    [[ ! -e $venv/autopar-installing ]] || flags+=(--force-reinstall)
    "$venv/bin/python" -m pip --version &>/dev/null || "$python" -m venv "$venv"
    touch "$venv/autopar-installing"
    cd "$root"
    "$venv/bin/python" -m pip install "${flags[@]}" --editable ".${1:+[$1]}"
    rm "$venv/autopar-installing"
    fingerprint | tee "$venv/autopar-ready" >"$stamp"
)
