#!/bin/sh
# nightly.sh FOLDER [OPTION...]: runs `torchrepro nightly` in FOLDER, and keeps its log there.
# It prints only when the night was not clean, so cron mails only then.
cd "$1" || exit 2
shift
summary=$("${TORCHREPRO:-torchrepro}" nightly "$@" 2>nightly.log)
status=$?
if [ "$status" -ne 0 ]; then
  printf '%s\n\nThe end of nightly.log:\n' "$summary"
  tail -n 15 nightly.log
fi
exit "$status"
