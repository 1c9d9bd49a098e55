#!/usr/bin/env bash
# Installs what is needed, then runs the demo.
start=$PWD
source "$(dirname "$0")/setup.sh" -e ".[transformers]"  # the extra is for the README's first example
cd "$start"
dino-extend demo "$@"
