# shellcheck shell=bash
# For scripts that install burstwire as a user would. Source it from the top of the checkout.
checkout=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# Usage: enter_fresh_environment PYTHON. It is outside the checkout, and sees nothing of the checkout's own.
enter_fresh_environment() {
    home=$(mktemp -d -p "$scratch")
    "$1" -m venv "$home/venv"
    cd "$home" || exit
    unset VIRTUAL_ENV PYO3_PYTHON PYTHONPATH
    export PATH=$home/venv/bin:${PATH//"$checkout/.venv/bin:"/} PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1
}

# Takes the arguments of `pip install`.
install_burstwire() {
    pip install "$@"
    python -c 'import burstwire, sys; assert burstwire.__file__.startswith(sys.prefix), burstwire.__file__'
}
