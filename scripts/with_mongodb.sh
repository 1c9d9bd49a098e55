#!/usr/bin/env bash
# Runs a command with a database for FiftyOne: the one in FIFTYONE_DATABASE_URI, else a temporary one on 127.0.0.1.
# mongod comes from PATH, else from conda-forge through micromamba, into the virtual environment's folder.
set -euo pipefail

fail() {
    echo "$1" >&2
    exit 2
}

[ $# -gt 0 ] || fail "Usage: $0 COMMAND [ARGUMENT...]"
export FIFTYONE_DO_NOT_TRACK=${FIFTYONE_DO_NOT_TRACK:-true}
[ -z "${FIFTYONE_DATABASE_URI:-}" ] || exec "$@"

prefix=${VIRTUAL_ENV:-${VENV:-$(dirname "$0")/../.venv}}/mongodb
mongod=$(command -v mongod || echo "$prefix/bin/mongod")
if [ ! -x "$mongod" ]; then
    command -v micromamba >/dev/null ||
        fail "There is no mongod, and no micromamba to install it. Install either, or set FIFTYONE_DATABASE_URI."
    echo "Installing MongoDB into $prefix." >&2
    micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge mongodb >&2
fi

port=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
folder=$(mktemp -d)
"$mongod" --bind_ip 127.0.0.1 --port "$port" --nounixsocket --dbpath "$folder" >"$folder/mongod.log" 2>&1 &
server=$!
trap 'kill "$server" 2>/dev/null || true; wait "$server" || true; rm -rf "$folder"' EXIT

until grep -qs "Waiting for connections" "$folder/mongod.log"; do
    kill -0 "$server" 2>/dev/null || fail "mongod did not start: $(tail -n 5 "$folder/mongod.log")"
    sleep 0.2
done

FIFTYONE_DATABASE_URI=mongodb://127.0.0.1:$port "$@"
