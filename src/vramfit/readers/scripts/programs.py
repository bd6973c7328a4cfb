"""The programs that start no run that is modelled: the harmless ones, and installers."""

import os
import re
import sys
from collections.abc import Sequence

from vramfit.readers.scripts.shell.files import Files
from vramfit.readers.scripts.shell.state import Word, is_known
from vramfit.readers.scripts.values import Value

# They start no process on the GPU.
_HARMLESS = re.compile(
    r"true|false|echo|printf|test|pwd|env|printenv|exec|trap|shopt|ulimit|umask|alias|unalias|hash|type|which|whereis"
    r"|command|jobs|disown|kill|pkill|killall|pgrep|ps|top|htop|free|df|du|nproc|lscpu|lspci|uname|hostname|whoami|id"
    r"|date|sleep|sync|clear|tput|uptime|ls|ll|tree|cat|head|tail|less|more|wc|sort|uniq|cut|paste|tr|tee|column|nl|rev"
    r"|tac|shuf|split|seq|bc|expr|yes|[ef]?grep|rg|g?sed|g?awk|jq|yq|envsubst|diff|cmp|comm|find|stat|file|touch|mkdir"
    r"|rm|rmdir|cp|mv|ln|chmod|chown|dirname|basename|realpath|readlink|dos2unix|patch|sponge|truncate|tar|(un)?zip"
    r"|g(un)?zip|pigz|xz|zstd|7z|bzip2|zcat|base64|(md5|sha\d+)sum|uuidgen|openssl|wget|curl|aria2c|gdown|rsync|scp|git"
    r"|git-lfs|aws|gsutil|gcloud|rclone|kaggle|hf|huggingface-cli|modelscope|wandb|swanlab|tensorboard|mlflow|ping|ip"
    r"|ifconfig|ss|netstat|lsof|getent|mail|logger|apt|apt-get|dpkg|yum|dnf|brew|ldconfig|pip[\d.]*|pipx|uv|poetry|conda"
    r"|mamba|micromamba|pixi|pyenv|virtualenv|venv|ensurepip|module|ml|spack|gcc|g\+\+|nvcc|cmake|ninja|nvidia-smi"
    r"|gpustat|nvtop|ds_report|scontrol|squeue|sinfo|sacct|scancel|accelerate|docker|singularity|apptainer|json\.tool"
    r"|bitsandbytes|ruff|black|mypy|shutdown|synthetic-data-kit|vramfit"
)
# llama.cpp's converters, which work on the CPU.
_CONVERTS = re.compile(r"python[\d.]* (\S*/)?convert[_-](hf|lora)[_-]to[_-]gguf\.py|llama-quantize .*")
_CAN_START = re.compile("find|uv|pipx|poetry|conda|(micro)?mamba|pixi|pyenv|docker|singularity|apptainer|wandb|mlflow")
_STARTS_ANOTHER = ("-exec", "-execdir", "run", "exec", "agent", "compose", "start")
_IDLE_MODULES = {*sys.stdlib_module_names} - {"subprocess", "runpy", "importlib"} | {
    *("datasets", "huggingface_hub", "tokenizers", "numpy", "pandas", "pyarrow", "polars", "sklearn", "scipy", "yaml"),
    *(
        "tqdm",
        "requests",
        "matplotlib",
        "seaborn",
        "wandb",
        "dotenv",
        "rich",
        "click",
        "typer",
        "fire",
        "jsonlines",
        "PIL",
    ),
    *("torch", "transformers", "peft", "trl", "accelerate", "bitsandbytes", "deepspeed", "flash_attn", "omegaconf"),
}
_IMPORT = re.compile(r"(?m)(?:^|;)[ \t]*(?:from ([\w.]+) import|import ((?:[\w.]+(?: as \w+)?,? *)+))")
_USES_THE_GPU = re.compile(
    r"(?<!Tokenizer)(?<!Processor)(?<!Config)\.from_(pretrained|config)|\.cuda\(|\.to\(|device\w* ?="
    r"|pipeline\(|Trainer\(|os\.(system|popen|exec|spawn)|\bexec\("
)
# IPython's line magics that set no variable and start no program of the script's.
IDLE_MAGICS = re.compile(
    r"(re|un)?load_ext|a(utoreload|import|utosave)|matplotlib|tensorboard|config|wandb|watermark|pip3?|uv|conda|mamba"
    r"|ls|ll|pwd|cat|less|more|rm|rmdir|mkdir|clear|who\w*|hist(ory)?|lsmagic|p(info2?|doc|def|source|ycat|db)|xmode"
    r"|precision|reset(_selective)?|xdel|env|\w+_version|autotime|apt(-get)?|colors|pprint"
)
_REQUIREMENT = re.compile(r"[A-Za-z][\w.-]*(\[[\w, -]*\])?\s*([<>=!~@;].*)?|(git\+|https?://).*")
_VALUED = re.compile(
    r"-[ifetc]|--(.*-url|find-links|editable|target|python|constraint|.*-strategy|torch-backend|no-binary)"
)


def is_harmless(words: Sequence[Word]) -> bool:
    name, arguments = os.path.basename(words[0].text), [each.text for each in words[1:]]
    if _CONVERTS.fullmatch(" ".join([name, *arguments[:1]])):
        return True
    starts = arguments if _CAN_START.fullmatch(name) else ()
    runs_a_script = name != "find" or any(re.search(r"python|sh$|\.py$", each) for each in arguments)
    return bool(_HARMLESS.fullmatch(name)) and not (runs_a_script and any(each in _STARTS_ANOTHER for each in starts))


def leaves_the_gpu_alone(python: str) -> bool:
    """Of a helper in which no training was found."""
    imported = (
        each.split()[0] for found in _IMPORT.findall(python) for each in "".join(found).split(",") if each.strip()
    )
    return all(each.partition(".")[0] in _IDLE_MODULES for each in imported) and not _USES_THE_GPU.search(python)


def requirements_of(words: Sequence[Word], files: Files) -> list[Value]:
    """What `pip install` or `uv add` is asked for, with the lines of each `-r` file."""
    texts = [os.path.basename(words[0].text), *(each.text for each in words[1:])]
    found = re.match(r"(uv )?pip[\d.]* (-\S+ )*install |uv add ", " ".join(texts))
    return _requirements(words[len(found[0].split()) :], files, "", 0) if found else []


def _requirements(words: Sequence[Word], files: Files, folder: str, depth: int) -> list[Value]:
    found: list[Value] = []
    for before, word in zip(("", *(each.text for each in words)), words, strict=False):
        if named := re.fullmatch(
            r"(?s)(?:-[a-zA-Z]*r |--requirement |\S* --requirement=)(.*)", f"{before} {word.text}"
        ):
            text = files.read(name := os.path.join(folder, named[1])) if depth < 3 else ""
            lines = (re.sub(r"(^|\s)(#|--hash).*", "", each).strip() for each in text.replace("\\\n", " ").splitlines())
            listed = [
                word._replace(text=each) for line in lines for each in (line.split() if line[:1] == "-" else [line])
            ]
            found += _requirements(listed, files, os.path.dirname(name), depth + 1)
        elif is_known(word.text) and _REQUIREMENT.fullmatch(word.text) and not _VALUED.fullmatch(before):
            found.append(Value(word.text, word.site))
    return found
