#!/usr/bin/env bash
# Installs what is needed, then runs the demo.
start=$PWD
source "$(dirname "$0")/setup.sh" -e ".[export]"
cd "$start"
dino-extend demo "$@"
