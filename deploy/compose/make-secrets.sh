#!/bin/sh
# Fills in the secrets that are missing under the given directory, and leaves the others as they are.
set -eu
cd "$1"
# Each container runs as another user. What guards a file is that its volume is mounted only where it is needed.
umask 022

for file in client/token service/admin-token grafana/password; do
    [ -s "$file" ] || printf '%s\n' "$(od -An -v -N24 -tx1 /dev/urandom | tr -d ' \n')" >"$file"
done
# A file of its own, because it may list many tokens, while Prometheus sends the whole of the one that it is given.
[ -s service/accepted-tokens ] || cat client/token >service/accepted-tokens
