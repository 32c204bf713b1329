# Sourced by the scripts beside it, from the repository's root.

# use_environment NAME REQUIREMENT: make or update .venvs/NAME with korch in it, and put it first on the PATH.
use_environment() {
    local environment="$PWD/.venvs/$1"
    if [ ! -x "$environment/bin/uv" ]; then
        "${PYTHON:-python3}" -m venv --clear "$environment"
        "$environment/bin/python" -m pip install --quiet --disable-pip-version-check uv
    fi
    "$environment/bin/uv" pip install --quiet --python "$environment/bin/python" --editable "$2"
    export PATH="$environment/bin:$PATH"
}
