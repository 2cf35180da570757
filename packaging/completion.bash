# shellcheck shell=bash
# Completion for farblk and farblkd. The choices come from the programs, so they are never stale.

# The attributes of the running programs, cut off after the part that is being typed.
_farblk_attributes() {
    local word=$1 path rest
    shift
    "$@" 2>/dev/null | while IFS= read -r path; do
        path=${path%% = *}
        [[ $path == "$word"* && $path != '# '* ]] || continue
        rest=${path#"$word"}
        if [[ $rest == */* ]]; then echo "$word${rest%%/*}/"; else echo "$path"; fi
    done | sort -u
}

# The values of one attribute of every export.
_farblk_exports() {
    local attribute=$1
    shift
    "$@" exports 2>/dev/null | sed -n "s|^exports/[^/]*/$attribute = ||p"
}

# Prints the choices for `word`, given the words before it.
_farblk_choices() {
    local word=$1 command=("$2") control=() previous=${*: -1}
    shift
    if [[ ${1##*/} == farblk ]] && (($# > 1)); then command+=("$2"); fi
    local is_group=false name
    if [[ ${command[1]:-} == export || ${command[1]:-} == snapshot ]]; then is_group=true; fi
    if $is_group && (($# > 2)); then command+=("$3"); fi
    if [[ $* =~ --control[\ =]([^\ ]+) ]]; then control=(--control "${BASH_REMATCH[1]}"); fi

    if [[ $word == -* ]]; then
        "${command[@]}" --help 2>/dev/null | grep -oE -- '--[a-z][a-z-]+' | sort -u
    elif { [[ ${1##*/} == farblk ]] && (($# == 1)); } || { $is_group && (($# == 2)); }; then
        "${command[@]}" --help 2>/dev/null | sed -nE 's/^  ([a-z]+)  .*/\1/p'
    else
        case ${command[*]:1}:$previous in
        *:--policy) printf '%s\n' round-robin min-inflight min-latency ;;
        *:--rw) printf '%s\n' read write randread randwrite ;;
        *:--device) printf '%s\n' auto ublk && compgen -G '/dev/nbd*' ;;
        *:--allow | *:--allow-ro) printf '%s\n' any local default ;;
        *:--control) ;;
        *:--from | 'export set:set' | 'export remove:'* | 'export resize:resize' | 'export move:move' | \
            'export rename:rename' | 'export accept:accept' | freeze:*)
            [[ " $* " == *' -- '* ]] || _farblk_exports name "$1" tree "${control[@]}"
            ;;
        'export set:'*)
            printf '%s\n' ro rw shared no-shared sync no-sync trim no-trim allow= allow-ro= \
                format=raw on-full=wait on-full=fail iops= bps= burst=
            ;;
        'snapshot create:create' | 'snapshot delete:delete' | 'snapshot rollback:rollback' | \
            'snapshot diff:diff' | 'snapshot list:'*)
            _farblk_exports name "$1" tree "${control[@]}" | grep -v @
            ;;
        'snapshot delete:'* | 'snapshot rollback:'* | 'snapshot diff:'*)
            _farblk_exports name "$1" tree "${control[@]}" | while IFS= read -r name; do
                if [[ $name == *@* && " ${*:4} " == *" ${name%@*} "* ]]; then echo "${name##*@}"; fi
            done
            ;;
        backup:backup) _farblk_exports name "$1" tree "${control[@]}" | grep @ ;;
        status:* | top:top)
            "$1" tree "${control[@]}" 2>/dev/null |
                sed -nE 's#^(exports/[^/@]*|rnbd-client/.*/rnbd)/name = ##p'
            ;;
        unmap:* | resume:*)
            "$1" tree "${control[@]}" 2>/dev/null | sed -n 's|^rnbd-client/.*/rnbd/name = ||p'
            ;;
        get:* | set:* | tree:*) _farblk_attributes "$word" "$1" tree "${control[@]}" ;;
        esac
    fi
}

_farblk() {
    # COMP_WORDS is of no use: bash also splits it at the colons in a path's name.
    local line=${COMP_LINE:0:COMP_POINT} words choice
    local word=${line##* }
    read -ra words <<<"${line% *}"
    COMPREPLY=()
    # A peer chooses some of these names, so the shell must never get to expand one.
    while IFS= read -r choice; do
        [[ $choice == "$word"* ]] || continue
        if [[ $choice == *[/=] ]]; then compopt -o nospace 2>/dev/null; fi
        if [[ $word == *[:=]* ]]; then choice=${choice#"${word%"${word##*[:=]}"}"}; fi
        printf -v choice '%q' "$choice"
        COMPREPLY+=("$choice")
    done < <(_farblk_choices "$word" "$1" "${words[@]:1}")
}

complete -o default -F _farblk farblk farblkd
