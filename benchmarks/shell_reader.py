"""The shell reader against bash: `python -m benchmarks.shell_reader [SEEDS [FIRST]]`.

A seeded generator composes scripts from ordinary constructs, and bash runs each with a `python` that records its words.
Every launch that the reader is certain of must be in the recording, and every recorded launch must be among the
reader's, unless it raised a doubt. An unknown word stands for any words.
"""

import random
import re
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from vramfit.gpus.capacity import capacity_for
from vramfit.readers.scripts.call import Circumstances
from vramfit.readers.scripts.shell.interpreter import Shell
from vramfit.readers.scripts.shell.state import is_known
from vramfit.readers.scripts.source import Source

# One write for each launch, so that those in the background do not mix.
RECORDER = '#!/bin/sh\nline=; for word in "$@"; do line="$line$word|"; done; echo "$line" >> "$RECORDING"\n'
START = 'A=2; B=8; C=3; S=lora; T="x y"; L=(1 "p q" 3); declare -A M=([k]=4 [j]=5)\n'
# In a form, @n is a number, @w a word, @c a condition, @b a block, @N and @S variables, and @i a new name.
FORMS = {
    "n": [
        *(
            "1",
            "4",
            "16",
            "$@N",
            "${@N}",
            "$@N",
            "${UNSET:-7}",
            "$((@N * 2))",
            "$(( (@N + @n) % 5 ))",
            "${#L[@]}",
            "${#@S}",
        ),
        *(
            "$((@N > 3 ? @n : 2))",
            "$(echo @n)",
            "`echo 6`",
            "${M[k]}",
            "$((@N / 2 - -1))",
            "$(expr 3 + 4)",
            "$(cat n.txt)",
        ),
        *("$((@N && @n || 0))", "$((1 << 3 | @N & 2))", "$(echo 5 | rev)"),
    ],
    "w": [
        *(
            "@n",
            "@n",
            "a/b.c.yaml",
            "'q r'",
            '"$@S"',
            "$@S",
            "${@S}_@n",
            '"${L[@]}"',
            "${L[*]}",
            '"${L[*]}"',
            "${L[1]}",
            '""',
        ),
        *(
            "${@S%.*}",
            "${@S##*/}",
            "${@S#?}",
            "${@S//o/0}",
            "${@S/ /-}",
            "${@S^^}",
            "${@S:1:2}",
            '"${@S: -2}"',
            "${@S:+--on}",
        ),
        *(
            "${@S:-d e}",
            '"${@S:-"d e"}"',
            "${@S-z}",
            "${NEW:=9}",
            "--k=@n",
            "v{1,2}",
            "{1..3}",
            '"$@"',
            "${1:-none}",
            "$#",
        ),
        *(
            '"${L[@]:1}"',
            "${!L[@]}",
            "$A/$B.$C",
            "a\\ b",
            '"$(basename "$@S" .yaml)"',
            '$(printf "%s-%d" k @n)',
            "${L[-1]}",
        ),
        *('"$(dirname "$0")/x"', "${L[@]/#/-}", '"${@:2}"', "$*", "$'e\\tf'", '"${M[j]}"', "$(uname)"),
    ],
    "c": [
        *(
            "[ @n -gt @n ]",
            '[ "$@S" = lora ]',
            "[[ $@S == *o* ]]",
            '[ -z "$@S" ]',
            '[ -n "$UNSET" ]',
            "(( @N < 5 ))",
            "true",
        ),
        *("false", "[[ @n -le 4 && $@S != x ]]", "test -f absent", "grep -q 7 n.txt", "! [ @n -eq 4 ]", "[ $# -gt 1 ]"),
        *('[ @n -lt 9 -a -n "$@S" ]', "[[ $@N =~ ^[0-9]+$ ]]", "[[ -z ${UNSET:-} || ( @n -eq 1 ) ]]"),
    ],
    "simple": [
        *["python t.py @w @w", "python t.py --n @n \\\n  @w"] * 5,
        *(
            "@N=@n",
            "@N=@n",
            "@S=@w",
            '@S="@n $@S"',
            "@S+=.x",
            "A=@n B=@n",
            "S=@w T=u  # two",
            "@S=",
            "export @N=@n",
            "L+=(@w)",
            "L=(@w\n  @w 0)",
            "L[1]=@n",
        ),
        *(
            "((@N += @n))",
            "((@N++))",
            "let @N=@N+1",
            "unset @S",
            "set -- @w @w",
            "shift",
            'read @N <<< "@n"',
            "M[k]=@n",
        ),
        *(
            'IFS=, read -r S T <<< "a,@n,c"',
            'read -ra L <<< "1 $@S"',
            'eval "@N=@n"',
            "source lib.sh",
            "echo @n > n.txt",
        ),
        *(
            'printf -v @S "%s_" @w',
            "@N=@n bash child.sh @w",
            "bash -c 'python c.py ${A:-0} \"$1\"' _ @w",
            "f @w @n",
            "g",
        ),
        *(
            "@c && @N=@n",
            "@c || @S=@w",
            "@c && python a.py @n || python b.py @w",
            "echo @n | read @N",
            "read @N < n.txt",
        ),
        *("timeout 9 env B=1 python w.py @w 2>&1 | tee log", "python j.py @w &\nwait", 'CMD="python v.py @n"; $CMD @w'),
        *(
            "cat > lib.sh <<END\nC=@n\nS=\\$A\nEND",
            "@c && exit 0",
            "@S=$(g)",
            "declare -i C",
            ": ${@S:=@n}",
            "echo @n | xargs python",
        ),
        *("sed -i s/7/9/ n.txt", "cp n.txt m.txt; @N=$(< m.txt)", 'R=A; python r.py "${!R}"'),
    ],
    "compound": [
        *("if @c; then\n@b\nfi", "if @c; then\n@b\nelif @c; then\n@b\nelse\n@b\nfi", "for @S in @w @w; do\n@b\ndone"),
        *("for @N in $(seq 1 3); do\n@c && continue\n@b\n@c && break\ndone", "for ((@i=0; @i<2; @i++)); do\n@b\ndone"),
        *(
            "@i=0\nwhile [ $@i -lt 2 ]; do\n@b\n@i=$((@i+1))\ndone",
            "(\n@b\n)",
            "{\n@b\n} > /dev/null",
            "{\n@b\n} | cat",
        ),
        *(
            'case "$@S" in\nlo*|x) @b\n;;\n"") @b\n;;\n*) @b\n;;\nesac',
            "while read -r @N; do\n@b\ndone <<END\n1\n@n\nEND",
        ),
        *("@i() {\nlocal @N=@n\n@b\n@c && return 1\n@b\n}\n@i @w || @N=0", "for @i in $(echo 1 2 | rev); do\n@b\ndone"),
        *(
            "@i=0\nuntil ((@i++ > 1)); do\n@b\ndone",
            "set -- --a @n --s @w\nwhile [ $# -gt 0 ]; do\n"
            "case $1 in\n--a) A=$2; shift;;\n--s) S=1;;\nesac\nshift\ndone",
        ),
    ],
}
FILES = {
    "lib.sh": "B=$((A + 1))\n",
    "child.sh": 'python child.py "${A:-none}" ${B:-none} "$@"\nA=99\n',
    "n.txt": "7\n",
}
FUNCTIONS = 'f() { local A=${2:-1}; B=$((B + 1)); python f.py "$@" "$A"; }\ng() { C=5; echo "r$A"; }\n'


def script(seed):
    draw, names = random.Random(seed), count()

    def filled(kind, depth):
        own = f"i{next(names)}"

        def part(found):
            if found[1] == "b":
                return block(depth + 1, 2)
            if found[1] in "NSi":
                return {"N": draw.choice("ABC"), "S": draw.choice("ST"), "i": own}[found[1]]
            return filled(found[1], depth)

        return re.sub(r"@([nwcbNSi])", part, draw.choice(FORMS[kind]))

    def block(depth, most):
        kinds = ("compound" if depth < 2 and draw.random() < 0.25 else "simple" for _ in range(draw.randint(1, most)))
        return "\n".join(filled(kind, depth) for kind in kinds)

    return f'{START}{FUNCTIONS}{block(0, 9)}\npython last.py "$A" "$B" "$C" "${{S-}}" "${{T-}}" "${{L[@]}}"\n'


@contextmanager
def workplace():
    with tempfile.TemporaryDirectory() as name:
        (recorder := Path(name, "python")).write_text(RECORDER)
        recorder.chmod(0o755)
        yield Path(name)


def read(path):
    """Each launch as a pattern, and whether the reader raised a doubt."""
    launches, others = [], []

    def start(command):
        name, *words = (each.text for each in command.words)
        if name == "python":
            pattern = "".join(re.escape(f"{each}|") if is_known(each) else r"(?:.*\|)?" for each in words)
            launches.append(
                (re.sub(r"(\(\?:\.\*\\\|\)\?)+", r"\1", pattern), command.is_certain, all(map(is_known, words)))
            )
        elif name not in ("rev", "grep", "sed", "uname"):
            others.append(name)

    shell = Shell(Circumstances(capacity_for("H100", None), folders=(path.parent,)), start)
    shell.run_script(Source(path, path.read_text()))
    return launches, bool(shell.unread or others)


def compare(seed, folder):
    """The counts for one script, and what the reader got wrong."""
    path, recording = folder / "run.sh", folder / "recording"
    for name, text in {**FILES, path.name: script(seed), recording.name: ""}.items():
        (folder / name).write_text(text)
    (folder / "m.txt").unlink(missing_ok=True)
    launches, has_doubt = read(path)
    environment = {"PATH": f"{folder}:/usr/bin:/bin", "RECORDING": str(recording)}
    ran = subprocess.run(
        ["bash", path], cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=20
    )
    if re.search(rb"syntax error|bad array subscript|expression", ran.stderr):
        return Counter(invalid=1), []  # bash abandons the rest of such a statement
    real = recording.read_text().splitlines()
    fitting = [[is_whole for pattern, _, is_whole in launches if re.fullmatch(pattern, line)] for line in real]
    faults = [f"missing {line}" for line, each in zip(real, fitting, strict=True) if not each and not has_doubt]
    faults += [
        f"invented {pattern}"
        for pattern, is_certain, _ in launches
        if is_certain and not any(re.fullmatch(pattern, line) for line in real)
    ]
    return Counter(scripts=1, doubted=has_doubt, launches=len(real), read=sum(map(any, fitting))), faults


def main(seeds=2000, first=0):
    totals = Counter()
    with workplace() as folder:
        for seed in range(first, first + seeds):
            counts, faults = compare(seed, folder)
            totals.update(counts + Counter(wrong=bool(faults)))
            if faults:
                print(f"seed {seed}: {faults[0]}")
    print(
        f"{totals['scripts']} scripts, besides {totals['invalid']} in which bash met an error of syntax or arithmetic"
    )
    print(f"{totals['wrong']} misread, {totals['doubted']} with a doubt")
    whole, launches = totals["read"], totals["launches"]
    print(f"{whole} of {launches} launches read in every word: {whole / launches:.1%}")
    return bool(totals["wrong"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
