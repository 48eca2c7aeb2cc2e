#!/bin/sh
# Usage: watchdog.sh FOLDER SIGNAL
# Each line of input lists the process groups now running. Input ends when the parent closes the
# pipe or dies, however it dies; the groups are then ended and the folder is removed.

while read -r line; do groups=$line; done

for group in $groups; do
  kill -s "$2" -- "-$group"
  kill -s CONT -- "-$group"
done

# A server that is still on its way out could write to the folder again.
tries=50
for group in $groups; do
  while kill -s 0 -- "-$group" && [ $((tries -= 1)) -gt 0 ]; do sleep 0.1; done
done

rm -rf -- "$1"
