#!/usr/bin/env bash
# write-manual.sh PROGRAM OUTPUT: trireme.1.in, with each command's --help in the place of @COMMANDS@.
set -euo pipefail
program=$1
template=$(dirname "$0")/trireme.1.in

# A flag that `serve` has described in the same words is only named again.
commands() {
    local command
    for command in $("$program" --help | awk '/^  [a-z]/ { print $1 }'); do
        "$program" "$command" --help
    done | sed -e 's/\\/\\e/g' -e 's/-/\\-/g' | awk '
        function end_command() {
            if (repeated) print ".PP\nAs for\n.BR serve :\n" repeated "."
            repeated = heading = ""
        }
        function describe(flag, text) {
            if ((flag, text) in of_serve) {
                sub(/^[^ ]*, /, "", flag)
                sub(/ .*/, "", flag)
                repeated = repeated (repeated ? ", " : "") "\\%" flag
                return
            }
            if (command == "serve") of_serve[flag, text]
            if (heading) print ".PP\n.I " heading
            heading = ""
            print ".TP\n\\fB" flag "\\fR\n\\&" text
        }
        /^Usage: / { end_command(); command = $3; print ".SS " substr($0, 8); next }
        /^[A-Za-z].*:$/ { heading = $0; next }
        /^  [^ ]/ { if (split(substr($0, 3), parts, /  +/) > 1) describe(parts[1], parts[2]); next }
        /^   / { sub(/^ +/, ""); describe(parts[1], $0); next }
        NF { print "\\&" $0 }
        END { end_command() }'
}

{
    sed -e "s/@VERSION@/$("$program" --version | cut -d ' ' -f 2)/" -e '/^@COMMANDS@$/,$d' "$template"
    commands
    sed '1,/^@COMMANDS@$/d' "$template"
} | gzip -9n >"$2"
