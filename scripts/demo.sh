#!/usr/bin/env bash
# Installs what is needed, then runs the demo.
source "$(dirname "$0")/setup.sh" -e .
dino-extend demo "$@"
