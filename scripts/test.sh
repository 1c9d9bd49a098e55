#!/usr/bin/env bash
# Installs what is needed, then runs the tests. Arguments go to pytest: -m "not slow" is the everyday subset.
source "$(dirname "$0")/setup.sh" -e ".[dev]"
pytest "$@"
