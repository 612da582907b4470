#!/usr/bin/env bash
# Rewrite every patch here against the present scripts. From the repository's root:
#
#   examples/forks/refresh.sh
#
# A fork whose changes collide with the script's is left in runs/forks/, with conflict markers. Mend it there, and run
# this again. A fork that you put there yourself, under its patch's name, becomes that patch.
set -euo pipefail

mkdir -p runs/forks
status=0
for patch in examples/forks/*.patch; do
  script=$(sed -n 's/^--- //p' "$patch")
  fork=runs/forks/$(basename "$patch" .patch).py
  [ -e "$fork" ] || patch --silent --merge --output "$fork" "$script" "$patch" || [ $? = 1 ]
  if grep -q '^<<<<<<<' "$fork"; then
    echo "mend the conflicts in $fork, then run this again" >&2
    status=1
    continue
  fi
  introduction=$(sed '/^--- /,$d' "$patch")
  changes=$(diff --unified=2 --label "$script" --label "$script" "$script" "$fork") || [ $? = 1 ]
  printf '%s\n\n%s\n' "$introduction" "$changes" > "$patch"
  rm "$fork"
done
exit $status
