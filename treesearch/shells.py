"""How a command is started under a shell. It is all in the arguments, so it asks nothing new of an old envd."""

Shell = tuple[str, ...]

SH: list[Shell] = [("/bin/sh",), ("sh",), ("bash",), ("dash",), ("busybox", "sh")]
"""What may run a shell line, best first."""
BASH: list[Shell] = [("/bin/bash",), ("bash",)]

MAX_ARGUMENT = 128 << 10
"""Linux's limit on the bytes of one argument or variable, with the NUL at its end."""
TOO_LONG = (
    "one argument or variable is limited to 128 KiB, a shell line or all of them together to 2 MiB, "
    "and a command with its stdin to 16 MiB; write the data to a file first"
)

# Both are for an interactive bash whose stdout is unread. The file cannot end the shell, move it, or shorten its PATH.
READ_BASHRC = r"""
_ts_path=$PATH: _ts_start=$PWD _ts_flags=$- _ts_aliases=$(alias -p)
exec() { [ "$BASHPID" = $$ ] || builtin exec "$@"; }
exit() { [ "$BASHPID" = $$ ] || builtin exit "$@"; }
. ~/.bashrc || :
"""
AFTER_BASHRC = r"""
\unalias -a
trap - DEBUG ERR RETURN; set +euxvC; unset -f exec exit; unset PROMPT_COMMAND TMOUT
eval "$_ts_aliases"; [ . -ef "$_ts_start" ] || builtin cd "$_ts_start"
while [ "$_ts_path" ]; do
    [[ :$PATH: = *:"${_ts_path%%:*}":* ]] || PATH=${PATH:+$PATH:}${_ts_path%%:*}
    _ts_path=${_ts_path#*:}
done
export PATH; set -"${_ts_flags//[^euxC]}"h; unset _ts_path _ts_start _ts_flags _ts_aliases
"""

# Most .bashrc files return at once unless bash is interactive, but such a bash treats signals, jobs and errors in its
# own way. So one reads the file, and hands its variables and functions to a plain one, through BASH_ENV.
_HAND_OVER = rf"""
_ts_arguments=("$@"); set --
{{ {READ_BASHRC}{AFTER_BASHRC} }} </dev/null >&2 9>&-
unset HISTFILE
exec 8< <(
    echo 'exec 8>&2 2>&-; shopt -s extglob; unset BASH_ENV'
    IFS=$'\n'
    for _ts_name in $(compgen -v); do
        case $_ts_name in
        BASH_ENV) declare -p BASH_ENV;;
        _|_ts_*|BASH*|COMP_*|DIRSTACK|EPOCH*|FUNCNAME|GROUPS|HIST*|IFS|LINENO|PIPESTATUS|PS[0-4]|UID|EUID|PPID) ;;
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
_INTERACTIVE = 'export HISTFILE=; exec -a bash "$BASH" --norc --noediting -i +m'
_MERGE = "exec 2>&1; "
_SILENCE = "exec 9>&2 2>&-; [ -w /dev/null ] && exec 2>/dev/null; "


def interactive(shell: Shell) -> list[str]:
    """The program and arguments of a shell that reads no start-up file, and leaves no history."""
    if shell in BASH:
        return [*shell, "--posix", "-c", _INTERACTIVE]
    # BusyBox writes its banner and prompts to stdout, so that goes with stderr, and the real one waits on 8.
    return [*shell, "-c", 'exec "$@" -i +m 8>&1 >&2', "sh", *shell]


def command_line(shell: Shell, command: str | list[str], bashrc: bool, merge_stderr: bool = False) -> list[str]:
    """The program and arguments that run a shell line, or another program."""
    line, *arguments = _in_pieces(command, shell) if isinstance(command, str) else ['exec "$@"', "sh", *command]
    merging = _MERGE if merge_stderr else ""
    if bashrc and shell in BASH:  # With --posix, this first bash passes over the image's BASH_ENV.
        start = f'{merging}{_SILENCE}{_INTERACTIVE} +H -c "$0" bash "$@"'
        return [*shell, "--posix", "-c", start, _HAND_OVER, line, *arguments]
    return [*shell, "-c", merging + line, *arguments]


def _in_pieces(line: str, shell: Shell) -> list[str]:
    """What follows `-c`. A line that is too long for one argument goes in several, which the shell joins."""
    if len(line.encode(errors="replace")) < MAX_ARGUMENT - len(_MERGE):
        return [line]
    step = MAX_ARGUMENT // 4 - 1  # A character takes up to four bytes.
    pieces = [line[at : at + step] for at in range(0, len(line), step)]
    joined = "".join(f"${{{number}}}" for number in range(1, len(pieces) + 1))
    return [f'eval "set --; {joined}"', shell[-1], *pieces]
