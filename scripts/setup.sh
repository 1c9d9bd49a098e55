# Sourced by demo.sh, test.sh and .ci/run: makes .venv in the checkout, installs the package there, and activates it.
# Arguments go to pip. PYTHON picks the interpreter (3.11 or later), and VENV another folder.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
VENV=${VENV:-.venv}
if [ ! -x "$VENV/bin/pip" ]; then
    "${PYTHON:=python3}" -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Set PYTHON to Python 3.11 or later.")'
    "$PYTHON" -m venv "$VENV"
fi
source "$VENV/bin/activate"
echo "Installing into $VENV; the first time, PyTorch takes a few minutes." >&2
pip install --quiet "$@"
