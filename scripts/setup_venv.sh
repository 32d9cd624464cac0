#!/bin/sh
# Creates or updates .venv, with the Python version in .python-version and the pins in constraints.txt.
# Usage: scripts/setup_venv.sh [EXTRA]
set -eu
cd "$(dirname "$0")/.."
root=$PWD
extra=${1:-}
required_version=$(cat .python-version)
stamp=.venv/.installed${extra:+-$extra}
# Includes the path, because an editable install breaks when the checkout moves.
checksum=$(pwd -P | cat - pyproject.toml constraints.txt | cksum)

fail() {
    printf '%s\n' "$@" >&2
    exit 1
}

get_venv_version() {
    .venv/bin/python -I -S -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null || true
}

# Sets $uv. Without a uv on PATH, installs one in .venv-uv.
find_uv() {
    uv=$(command -v uv) && "$uv" --version >/dev/null 2>&1 && return
    uv=$root/.venv-uv/bin/uv
    requirement=$(grep '^uv==' constraints.txt)
    case $("$uv" --version 2>/dev/null) in "uv ${requirement#uv==}"*) return ;; esac
    echo "Installing uv in .venv-uv"
    python=${PYTHON:-python3}
    # Inside the checkout, a pyenv shim fails if pyenv lacks the version in .python-version.
    { "$python" -m venv --clear .venv-uv 2>/dev/null || (cd / && "$python" -m venv --clear "$root/.venv-uv"); } &&
        .venv-uv/bin/python -m pip install --quiet --disable-pip-version-check "$requirement" ||
        fail "Error: cannot install uv with $python, which needs the venv module and a package index." \
            "Install uv (https://docs.astral.sh/uv/getting-started/installation/) and rerun the command."
}

find_interpreter() {
    "$uv" python find --system --no-project "$required_version" 2>/dev/null
}

download_interpreter() {
    echo "Python $required_version is not installed; downloading it"
    # Without retries and with short timeouts, an unreachable server is reported within seconds.
    UV_HTTP_RETRIES=${UV_HTTP_RETRIES:-0} UV_HTTP_CONNECT_TIMEOUT=${UV_HTTP_CONNECT_TIMEOUT:-5} \
        UV_HTTP_TIMEOUT=${UV_HTTP_TIMEOUT:-10} "$uv" python install --no-bin "$required_version"
}

create_venv() {
    interpreter=$(find_interpreter) || { download_interpreter && interpreter=$(find_interpreter); } ||
        fail "Error: Python $required_version is required, but it is not installed and the download failed." \
            "Install it in one of these ways, put python$required_version on PATH, and rerun the command:" \
            "  uv python install $required_version   (UV_PYTHON_INSTALL_MIRROR selects a mirror)" \
            "  pyenv install $required_version" \
            "  conda create --name python$required_version python=$required_version" \
            "  your system's package manager, or https://www.python.org/downloads/"
    if [ -e .venv ]; then
        echo "Replacing .venv, which does not run Python $required_version"
        # An activated .venv may provide the uv in use.
        case $uv in "$root"/.venv/*) rm -rf .venv && hash -r && find_uv ;; *) rm -rf .venv ;; esac
    fi
    "$uv" venv --quiet --no-project --python "$interpreter" .venv
}

venv_version=$(get_venv_version)
if [ "$venv_version" = "$required_version" ] && [ "$(cat "$stamp" 2>/dev/null)" = "$checksum" ]; then
    exit 0
fi
find_uv
[ "$venv_version" = "$required_version" ] || create_venv
echo "Installing Trimtab${extra:+ [$extra]} and its dependencies in .venv"
# uv omits pip. Without it, `pip install` in the activated .venv would modify another environment.
"$uv" pip install --quiet --python .venv/bin/python --constraint constraints.txt \
    --editable ".${extra:+[$extra]}" pip
echo "$checksum" >"$stamp"
