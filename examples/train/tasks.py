"""Writes a family of shell tasks in Harbor's layout. Each takes two turns: read a note, then do what it says.

All share one environment, and so one template. A held-out task has a note and file names that no other task has.
"""

import sys
from itertools import cycle
from pathlib import Path

WORDS = """apple bread chair dance eagle field glass horse island judge knife lemon money night ocean paper queen river
stone table uncle voice water youth angle beach cloud dream earth fruit green house metal north plant radio sugar train
video wheel brain coast dress floor grass heart light music nurse party robot snake tiger world bird camp desk fish gold
hill iron king lake moon nest park rain ship tree wind wolf farm baby ball bank bell boat bone book cake card city coat
corn door duck face fire flag food frog game gate hair hand lamp leaf lion milk nose pool ring road rock roof rose salt
sand seed shoe snow song soup star tail tent town wall wave wood yard"""
TASKS, HELD_OUT = 48, 16

# What the note says, and the command that does it.
KINDS = [
    ("Make a directory named {0}.", "mkdir {0}"),
    ("Remove the file {0}.", "rm {0}"),
    ("Move the file {0} to {1}.", "mv {0} {1}"),
    ("Copy the file {0} to {1}.", "cp {0} {1}"),
]

GRADER = """#!/bin/bash
# This runs in a fresh machine that gets only /work. Any other change to that folder fails the task.
cd /work && shopt -s dotglob
describe() {
    for path in *; do
        if [[ -f $path ]]; then read -rd '' text < "$path"; echo "$path=$text"
        elif [[ -d $path ]]; then echo "$path/"
        else echo "$path?"
        fi
    done
}
[[ $(describe) == "$(< /tests/expected)" ]] && reward=1 || reward=0
echo $reward > /logs/verifier/reward.txt
"""


def after(files, command):
    """Each file's text, and None for a directory."""
    program, source, *target = command.split()
    kept = {path: text for path, text in files.items() if path != source or program == "cp"}
    return kept | ({source: None} if program == "mkdir" else dict.fromkeys(target, files[source]))


def write(folder):
    """Into `folder`/train and `folder`/held-out."""
    words, files, commands = iter(WORDS.split()), {}, {}
    for _, (wording, command) in zip(range(TASKS), cycle(KINDS)):
        note, *names = (next(words) for _ in range(1 + command.count("{")))
        files[note], commands[note] = wording.format(*names), command.format(*names)
        if not command.startswith("mkdir"):
            files[names[0]] = f"about {names[0]}"
    setup = "; ".join(f"echo {text} > {path}" for path, text in files.items())
    for number, (note, command) in enumerate(commands.items()):
        expected = sorted(after(files, command).items())
        contents = {
            "instruction.md": f"Do what the file {note} says.",
            "task.toml": "[verifier]\ntimeout_sec = 60",
            "environment/Dockerfile": f"FROM base\nWORKDIR /work\nRUN {setup}",
            "solution/solve.sh": f"#!/bin/bash\n{command}",
            "tests/test.sh": GRADER.strip(),
            "tests/expected": "\n".join(f"{path}={text}" if text else f"{path}/" for path, text in expected),
        }
        task = Path(folder, "train" if number < TASKS - HELD_OUT else "held-out", f"{command.split()[0]}-{note}")
        for path, text in contents.items():
            (task / path).parent.mkdir(parents=True, exist_ok=True)
            (task / path).write_text(f"{text}\n")


if __name__ == "__main__":
    write(sys.argv[1])
