"""Programs that only start another: env, timeout, srun, uv run, a container. And what Slurm gives a job."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from vramfit.readers.scripts.shell.state import GAP, Word
from vramfit.readers.scripts.source import Source, Spot


class _Wrapper(NamedTuple):
    valued: str = ""  # the options whose value is the next word
    operands: int = 0  # the words between the options and the command
    paired: str = ""  # the options that take a name and a value


def _all_but(switches: str) -> str:
    return f"(?!({switches})$)(-[a-zA-Z]|--.+)"


_SLURM = _all_but(
    "-[lukKvQOsWH]|--(pty|label|unbuffered|exclusive|overlap|exact|verbose|quiet|wait|parsable|requeue|no-.*|"
    "kill-on-bad-exit|overcommit|oversubscribe|container-(writable|mount-home|remap-root))"
)
_DOCKER = _all_but("-[itdP]|--(rm|init|privileged|interactive|tty|detach|read-only)")
_IMAGE = "-[BHWo]|--(bind|env|env-file|pwd|cwd|home|overlay|workdir|mount)"
_MPI = ("mpirun", "mpiexec")
_MPI_VALUED = (
    "-[xncNHf]|--?(np|hosts?|hostfile|machinefile|(bind-to|map-by|rank-by)|npernode|ppn|wdir|wd|prefix|output-filename)"
)
_WRAPPERS = {
    **dict.fromkeys(_MPI, _Wrapper(_MPI_VALUED, paired="--?g?(mca|env)")),
    **dict.fromkeys(("nohup", "setsid", "unbuffer", "poetry run", "pipenv run", "pdm run", "hatch run"), _Wrapper()),
    **dict.fromkeys(("conda run", "mamba run", "micromamba run"), _Wrapper("-[np]|--(name|prefix|cwd)")),
    **dict.fromkeys(("srun", "sbatch", "salloc"), _Wrapper(_SLURM)),
    **{f"{name} {verb}": _Wrapper(_DOCKER, 1) for name in ("docker", "podman") for verb in ("run", "exec")},
    **{f"{name} {verb}": _Wrapper(_IMAGE, 1) for name in ("singularity", "apptainer") for verb in ("run", "exec")},
    "uv run": _Wrapper("-p|--(with.*|python|extra|group|project|directory|env-file|package|index.*)"),
    "dotenv run": _Wrapper(),
    "pixi run": _Wrapper("-e|--(environment|manifest-path)"),
    "env": _Wrapper("-[uC]|--(unset|chdir)"),
    "time": _Wrapper("-[fo]"),
    "timeout": _Wrapper("-[sk]|--(signal|kill-after)", 1),
    "nice": _Wrapper("-n"),
    "ionice": _Wrapper("-[cn]"),
    "stdbuf": _Wrapper("-[ioe]"),
    "sudo": _Wrapper("-[ug]"),
    "taskset": _Wrapper("", 1),
    "numactl": _Wrapper("-[NmCi]"),
}
_SBATCH = re.compile(r"(?m)^#SBATCH\s+(-[\w-]+)[= ]\s*(\S+)")
_SHORT = {"-G": "--gpus", "-N": "--nodes", "-a": "--array"}


class Unwrapped(NamedTuple):
    name: str
    words: list[Word]
    variables: dict[str, Word | None]  # None unsets one
    options: dict[str, Word]
    is_isolated: bool  # the caller's environment does not reach the command
    detaches: bool
    env_files: list[str]
    mounts: list[str]  # the paths at which a container finds something of the host's

    @property
    def starts_several(self) -> bool:
        """Without a count, MPI starts a process for each core."""
        counts = {self.options[each].text for each in ("-np", "--np", "-n", "-c") if each in self.options}
        return self.name in _MPI and (counts != {"1"} or any(each.text == ":" for each in self.words))

    @property
    def folder(self) -> Word | None:
        own = ("-w", "--workdir") if self.is_isolated else ("-C",)
        names = ("--chdir", "--cwd", "--pwd", "--directory", "-wdir", "--wdir", "-wd", *own)
        return next((self.options[each] for each in names if each in self.options), None)


def _listed_variables(word: Word) -> dict[str, Word]:
    pairs = (each.partition("=") for each in re.split(r",(?=\w+=)", word.text))
    return {key: word._replace(text=text if equals else GAP) for key, equals, text in pairs if key != "ALL"}


def unwrapped(words: Sequence[Word]) -> Unwrapped | None:
    first = os.path.basename(words[0].text)
    name = first if first in _WRAPPERS or not words[1:] else f"{first} {words[1].text}"
    if not (wrapper := _WRAPPERS.get(name)):
        return None
    rest, options, variables = list(words[len(name.split()) :]), dict[str, Word](), dict[str, Word | None]()
    env_files = [".env"] if first in ("dotenv", "pipenv") else []
    mounts = []
    while rest and (rest[0].text.startswith("-") or (first in ("env", "sudo", "time") and "=" in rest[0].text)):
        if name == "uv run" and rest[0].text in ("-m", "--module"):
            rest = [rest[0]._replace(text="python"), rest[0]._replace(text="-m"), *rest[1:]]
            break
        word = rest.pop(0)
        if rest[1:] and re.fullmatch(wrapper.paired, word.text):
            variables |= {rest[0].text: rest[1]} if word.text.endswith("env") else {}
            del rest[:2]
            continue
        option, equals, text = word.text.partition("=")
        value = (
            rest.pop(0) if rest and not equals and re.fullmatch(wrapper.valued, option) else word._replace(text=text)
        )
        options[option] = value
        if not option.startswith("-"):
            variables[option] = value
        elif option in ("-v", "--volume", "-B", "--bind") and wrapper.operands:
            host, _, inside = value.text.removesuffix(":ro").partition(":")
            mounts += [inside] if os.path.basename(host) != os.path.basename(inside) else []
        elif option == "-x" and first in _MPI:
            key, is_set, text = value.text.partition("=")
            variables |= {key: value._replace(text=text)} if is_set else {}
        elif option == "--env-file":
            env_files.append(value.text)
        elif first == "env" and option in ("-u", "--unset"):
            variables[value.text] = None
        elif (option in ("-e", "--env") and wrapper.operands) or option == "--export":
            variables |= _listed_variables(value)
    is_docker = first in ("docker", "podman")
    is_isolated = is_docker or bool({"--cleanenv", "--containall"} & {*options}) or (first == "env" and "-i" in options)
    if is_docker and (cards := options.get("--gpus")) and "device=" in cards.text:
        variables.setdefault("CUDA_VISIBLE_DEVICES", cards._replace(text=cards.text.strip('"').partition("=")[2]))
    detaches = is_docker and any(re.fullmatch(r"-[it]*d[it]*|--detach", each) for each in options)
    return Unwrapped(first, rest[wrapper.operands :], variables, options, is_isolated, detaches, env_files, mounts)


def sbatch_options(source: Source) -> dict[str, Word]:
    return {found[1]: Word(found[2], Spot(source, found.span(2))) for found in _SBATCH.finditer(source.text)}


def slurm_variables(options: dict[str, Word]) -> dict[str, Word]:
    """Those that these options of sbatch or srun decide."""
    asked = {_SHORT.get(name, name): word for name, word in options.items()}
    variables = {"SLURM_ARRAY_TASK_ID": Word(GAP, asked["--array"].spot)} if "--array" in asked else {}
    variables |= _listed_variables(asked["--export"]) if "--export" in asked else {}
    if "--gres" in asked and (cards := re.search(r"gpu[^,]*", asked["--gres"].text)):
        asked["--gpus-per-node"] = asked["--gres"]._replace(text=cards[0] if ":" in cards[0] else "1")
    if not (word := asked.get("--gpus-per-node") or asked.get("--gpus")):
        return variables
    count, nodes = word.text.rpartition(":")[2], asked.get("--nodes", Word("1")).text
    if not re.fullmatch(r"\d{1,6} [1-9]\d{0,5}", f"{count} {nodes}"):
        return variables | {"SLURM_GPUS": Word(GAP, word.spot)}
    each = int(count) if "--gpus-per-node" in asked else -(-int(count) // int(nodes))
    counts = dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), int(nodes)) | {"SLURM_GPUS": each * int(nodes)}
    counts |= dict.fromkeys(("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE"), each)
    return variables | {name: Word(str(number), word.spot) for name, number in counts.items()}
