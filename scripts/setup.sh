# Sourced by demo.sh, test.sh and .ci/run: makes .venv in the checkout, installs the package there, and activates it.
# Arguments go to pip. PYTHON picks the interpreter (3.11 or later), and VENV another folder.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
VENV=${VENV:-.venv}
[ -x "$VENV/bin/pip" ] || "${PYTHON:-python3}" -m venv "$VENV"
source "$VENV/bin/activate"
echo "Installing into $VENV; the first time, PyTorch takes a few minutes." >&2
pip install --quiet "$@"
