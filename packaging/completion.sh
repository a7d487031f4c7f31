# shellcheck shell=bash
# Bash completion for trireme. Commands, flags and choices come from the program's own --help.

_trireme() {
    local typed=${COMP_WORDS[COMP_CWORD]} flag=${COMP_WORDS[COMP_CWORD - 1]} help words
    # Bash makes three words of --flag=value.
    if [[ $typed == = ]]; then
        typed=
    elif [[ $flag == = ]]; then
        flag=${COMP_WORDS[COMP_CWORD - 2]}
    fi

    if ((COMP_CWORD == 1)); then
        words="$("${1/#\~/$HOME}" --help | awk '/^  [a-z]/ { print $1 }') --help --version"
    else
        help=$("${1/#\~/$HOME}" "${COMP_WORDS[1]}" --help 2>/dev/null)
        if [[ $typed == -* ]]; then
            words="$(grep -oE -e '^  (-[-a-z]+, )?--[-a-z0-9]+' -e '--no-[-a-z0-9]+' <<<"$help" | tr -d ,) --help"
        else
            words=$(awk -v flag="${flag//_/-}" '
                /^  -/ { value = $1 ~ /,$/ ? $3 : $2 }
                /^  -/ && ($1 == flag || $1 == flag "," || $2 == flag) && value ~ /\|/ {
                    gsub(/[|=]/, " ", value)
                    print value
                }' <<<"$help")
        fi
    fi
    mapfile -t COMPREPLY < <(compgen -W "$words" -- "$typed")
}

# Where nothing matches, file names are offered.
complete -o default -F _trireme trireme
