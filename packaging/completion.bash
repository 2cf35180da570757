# shellcheck shell=bash
# Completion for farblk and farblkd. The choices come from --help, so they are never out of date.

_farblk() {
    local word=${COMP_WORDS[COMP_CWORD]} command=("$1") choices=
    if [[ ${1##*/} == farblk ]] && ((COMP_CWORD > 1)); then command+=("${COMP_WORDS[1]}"); fi

    if [[ $word == -* ]]; then
        choices=$("${command[@]}" --help 2>/dev/null | grep -oE -- '--[a-z][a-z-]+' | sort -u)
    elif [[ ${1##*/} == farblk ]] && ((COMP_CWORD == 1)); then
        choices=$("$1" --help 2>/dev/null | sed -nE 's/^  ([a-z]+)  .*/\1/p')
    else
        case ${COMP_WORDS[COMP_CWORD - 1]} in
        --policy) choices='round-robin min-inflight min-latency' ;;
        --rw) choices='read write randread randwrite' ;;
        esac
    fi
    mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")
}

complete -o default -F _farblk farblk farblkd
