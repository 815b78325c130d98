"""How a command is started under a shell. It is all in the arguments, so it asks nothing new of an old envd."""

READ_BASHRC = r"""
_ts_path=$PATH _ts_folder=$PWD _ts_flags=$- _ts_aliases=$(alias -p)
exec() { [ "$BASHPID" = $$ ] || builtin exec "$@"; }
exit() { [ "$BASHPID" = $$ ] || builtin exit "$@"; }
{
    . ~/.bashrc || :
    trap - DEBUG ERR RETURN; set +euxvC; unalias -a; unset -f exec exit; unset PROMPT_COMMAND TMOUT
    eval "$_ts_aliases"; builtin cd "$_ts_folder"
    _ts_path+=:
    while [ "$_ts_path" ]; do
        [[ :$PATH: = *:"${_ts_path%%:*}":* ]] || PATH=${PATH:+$PATH:}${_ts_path%%:*}
        _ts_path=${_ts_path#*:}
    done
    export PATH; set -"${_ts_flags//[^euC]}"h; unset _ts_path _ts_folder _ts_flags _ts_aliases
} </dev/null >&2 9>&-
"""
"""For an interactive bash whose stderr is unread. The file cannot end the shell, move it, or shorten its PATH."""

# Most .bashrc files return at once unless bash is interactive, but such a bash treats signals, jobs and errors in its
# own way. So one reads the file, and hands its variables and functions to a plain one, through BASH_ENV.
_HAND_OVER = rf"""
_ts_arguments=("$@"); set --
{READ_BASHRC}
unset HISTFILE
exec 8< <(
    echo 'exec 8>&2 2>&-; shopt -s extglob; unset BASH_ENV'
    IFS=$'\n'
    for _ts_name in $(compgen -v); do
        case $_ts_name in
        BASH_ENV) declare -p BASH_ENV;;
        _|_ts_*|BASH*|COMP_*|DIRSTACK|EPOCH*|FUNCNAME|GROUPS|HIST*|IFS|LINENO|PIPESTATUS|PS[0-4]|*UID|PPID) ;;
        RANDOM|SRANDOM|SECONDS|SHELLOPTS|SHLVL|COLUMNS|LINES|MAILCHECK) ;;
        *) declare -p "$_ts_name";;
        esac
    done
    declare -f
    echo 'shopt -u extglob; exec 2>&8 8>&-'
    [ "$BASH_ENV" ] && echo '[ -r "$BASH_ENV" ] && . "$BASH_ENV"'
)
BASH_ENV=/dev/fd/8 exec -a bash "$BASH" -c "${{_ts_arguments[@]}}" 2>&9 9>&-
"""
_WITH_BASHRC = """
command -v bash >/dev/null && HISTFILE= exec bash --norc --noediting +H -i +m -c "$0" bash "$@" 9>&2 2>/dev/null
exec /bin/sh -c "$@"
"""


def command_line(command: str | list[str], *, bashrc: bool = False, merge_stderr: bool = False) -> list[str]:
    """The program and arguments that run a shell line, or another program."""
    if isinstance(command, list) and not (bashrc or merge_stderr):
        return command
    line, *arguments = [command] if isinstance(command, str) else ['exec "$@"', "sh", *command]
    merging = "exec 2>&1; " if merge_stderr else ""
    if bashrc:
        return ["/bin/sh", "-c", merging + _WITH_BASHRC, _HAND_OVER, line, *arguments]
    return ["/bin/sh", "-c", merging + line, *arguments]
