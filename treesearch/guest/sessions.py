"""How a shell and Python are driven as sessions. envd/guest/sessions.py describes their descriptors.

A session notes its folder and exported variables after each input, for the one that may replace it. The note is a file
in the guest's memory, so it forks with the node and no diff shows it. A stored node may hold a shell that an earlier
release started, so every command brings all the code that it needs.
"""

import hashlib
import secrets
import shlex
from importlib.resources import files
from typing import Any

from treesearch import shells
from treesearch.models.actions import Session
from treesearch.shells import Shell

_PYTHON = files("envd.payloads").joinpath("python_session.py").read_text()
_MAX_INLINE = 1000

# `ulimit -f` must not end the shell. A note without its last line was cut short, and is not used.
_SAVE = r"""{
\trap '' XFSZ
\[ -O NOTE ] || (\umask 77; \set -C; \: >NOTE)
if \[ . -ef "${PWD-}" ]; then _ts_folder=$PWD; else _ts_folder=$(\command pwd -P) || _ts_folder=${PWD-}; fi
\command export _ts_folder
\[ -O NOTE ] && { \command export -p; \command echo "_ts_saved=whole${_ts_bashrc-}"; } >|NOTE
\unset _ts_folder; \trap - XFSZ
} 2>&- || \:"""
# The first reading only tells whether the note is whole. The second leaves out what the shell had unset.
_RESTORE = r"""{
_ts_saved=$([ -O NOTE ] && command . NOTE && echo "$_ts_saved")
if [ "$_ts_saved" ]; then
    [ "${BASH_VERSION-}" ] && unset $(compgen -e)
    command . NOTE
    _ts_before=${OLDPWD-}
    command cd "$_ts_folder" && _ts_folder= || command cd -P .
    OLDPWD=$_ts_before
fi
} 2>&- || :"""
_REPORT_RESTORED = r"""
case ${_ts_saved-}:${_ts_folder-} in
:*) ;;
*:) echo '[it kept its folder and exported variables]';;
*) printf '[it kept its exported variables, but cannot enter %s, so it is in %s]\n' "$_ts_folder" "$PWD";;
esac >&6"""
_FORGET = "unset _ts_folder _ts_before"


def arguments(action: Session, shell: Shell) -> dict[str, Any]:
    """Those of envd's `session` operation."""
    token, note = secrets.token_hex(4), _note(action)
    if action.session == "python":
        argv, script = ["python3", "-u", "-c", _PYTHON, note], action.input
        if shell:
            argv = shells.command_line(shell, f"exec {shlex.join(argv)} 2>&6", action.bashrc)
        begin, recover = f"{token} {'' if action.seed is None else action.seed}\n", ""
    else:
        # Only an interactive shell outlives an interrupt or a syntax error. Its prompts go to a stderr that is unread.
        argv, script = shells.interactive(shell), action.input + "\n"
        # An interrupt drops the rest of the line, so the report is then asked for again.
        recover = f"_ts_status=$?; {_SAVE.replace('NOTE', note)}; \\command echo {token} $_ts_status >&7\n"
        begin = f"{_preparation(action, note)}{_execution(action)}; {recover}"
    name = name_of(action)
    return {"name": name, "argv": argv, "script": script.encode(), "token": token, "begin": begin, "recover": recover}


def name_of(action: Session) -> str:
    return f"{action.session} session {action.name!r}"


def as_command(action: Session) -> str | list[str]:
    """The input as a command of its own, for a guest in which no session can start."""
    if action.session == "python":
        return ["python3", "-c", action.input]
    save, restore = (text.replace("NOTE", _note(action)) for text in (_SAVE, _RESTORE))
    return f"eval {shlex.quote(f'{restore}; {_FORGET}')}; trap {shlex.quote(save)} EXIT\n{action.input}"


def corrected(stderr: bytes) -> bytes:
    """envd says of every restarted session that its state is gone. The session then says what it kept."""
    return stderr.replace(b"restarted; its earlier state is gone]\n[it kept ", b"restarted; it kept ", 1)


def _note(action: Session) -> str:
    return f"/dev/shm/.treesearch-{action.session}-{hashlib.sha256(action.name.encode()).hexdigest()[:16]}"


def _preparation(action: Session, note: str) -> str:
    """Each part runs once in a shell's life. Until then it is quoted, which is quick to read past."""
    save, restore = (text.replace("NOTE", note) for text in (_SAVE, _RESTORE))
    first = f"""_ts_ready=yes; command true >&8 && _ts_stdout=8
    {restore}{_REPORT_RESTORED}; {_FORGET}
    case $(trap) in *EXIT*) ;; *) trap {shlex.quote(save)} EXIT;; esac"""
    # On a line of its own, so that no `!` in the next is looked up in the history.
    text = "case ${BASH_VERSION-} in ?*) \\set +H +o history;; esac\n" + _when("${_ts_ready-}", "''", first)
    if action.bashrc:
        # A timeout may interrupt the file. What the last shell made of the file's variables outranks a new reading.
        read = _when("${BASH_VERSION:+bash}${_ts_bashrc-}", "bash", f"_ts_bashrc=begun{shells.READ_BASHRC}")
        again = f"case ${{_ts_saved-}} in *read) {restore}; {_FORGET};; esac"
        after = _when("${_ts_bashrc-}", "begun", f"_ts_bashrc=read{shells.AFTER_BASHRC}{again}")
        text += f"{{ {read}{after}}} </dev/null >&2 5<&- 6>&- 7>&- || \\:; "
    return text + "\\unset _ts_saved; "


def _when(word: str, pattern: str, code: str) -> str:
    return f"case {word} in {pattern}) \\eval {shlex.quote(code)};; esac; "


def _execution(action: Session) -> str:
    seed, stderr = action.seed, 1 if action.merge_stderr else 6
    streams = f'>&"${{_ts_stdout-1}}" 2>&{stderr} 8<&5 5<&- 6>&- 7>&-'
    seeding = "" if seed is None else f"RANDOM={seed}; export TREESEARCH_SEED={seed} PYTHONHASHSEED={seed}; "
    # Without /proc or /dev the input's file cannot be opened. So a short one, such as the repair, is inline too.
    refusal = f"echo 'without /dev/null and /proc, an input is up to {_MAX_INLINE} characters' >&2; (exit 126)"
    inline = shlex.quote(action.input if len(action.input) <= _MAX_INLINE else refusal)
    return (
        f"{seeding}if \\[ -r /dev/fd/5 ] && \\[ -r /dev/null ]; then . /dev/fd/8 </dev/null {streams}; "
        f"else \\eval {inline} <&- {streams}; fi"
    )
