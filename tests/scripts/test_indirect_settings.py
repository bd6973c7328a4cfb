"""Settings that reach a run by way of its environment or its project's files, each beside a harmless twin."""

import json
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.scripts.test_side_effects import SIZED, fits
from tests.scripts.test_training import OPENING

READS = "import json\nsize = json.load(open('c.json'))['n']"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(f"{OPENING}import os\nsize = int(os.getenv('SIZE', 1)){SIZED}")
    Path("conf.py").write_text("size = 1")


def notebook(*cells):
    return json.dumps({"nbformat": 4, "cells": [{"cell_type": "code", "source": each} for each in cells]})


@pytest.mark.parametrize(
    ("command", "code"),
    [
        *((each, 1) for each in ("checkout other", "pull", "switch other", "apply a.diff", "reset --hard", "stash")),
        *((each, 1) for each in ("-C . pull --rebase", "checkout -b new origin/other", "stash pop | tee log")),
        *((each, 0) for each in ("status", "checkout -b new", "stash list", "commit -m pull")),
    ],
)
def test_git_before_a_launch(check, command, code):
    assert check(f"git {command}\npython train.py", name="run.sh").code == code


def test_git_after_a_launch(check):
    assert check("python train.py\ngit pull", name="run.sh").code == 0


@pytest.mark.parametrize(("setting", "code"), [("size = 1", 0), ("from conf import size", 1)])
def test_git_in_python_changes_only_what_is_read_from_files(check, setting, code):
    assert check(notebook(OPENING, "!git pull", setting + SIZED), name="train.ipynb").code == code
    assert fits(f"{OPENING}import os\nos.system('git pull')\n{setting}{SIZED}") == (not code)


@pytest.mark.parametrize(
    "start",
    [
        "uv run --env-file .env",
        "docker run --env-file .env --env-file other.env image",
        "dotenv run --",
        "pipenv run",
        "#SBATCH --export=ALL,SIZE=%s\nsrun",
    ],
)
@pytest.mark.parametrize(("size", "code"), [("1", 0), ("4096", 1)])
def test_variables_that_a_wrapper_sets(check, start, size, code):
    Path(".env").write_text(f"# The batch\nSIZE={size}\n")
    Path("other.env").write_text("OTHER=1\n")
    assert check(f"{start.replace('%s', size)} python train.py", name="run.sh").code == code


@pytest.mark.parametrize("start", ["source absent.env;", "uv run --env-file absent.env"])
def test_a_file_of_variables_that_is_not_here(check, start):
    assert check(f"{start} python train.py", name="run.sh").code != 0


@pytest.mark.parametrize(
    "start",
    [
        "source ./.bashrc;",
        "export APPTAINERENV_SIZE=4096; apptainer exec image.sif",
        "conda env config vars set SIZE=4096; conda activate llm;",
        "UV_ENV_FILE=.bashrc.env uv run",
        "echo 'python $2' > go.sh; BASH_ENV=.bashrc bash go.sh",
    ],
)
def test_variables_that_are_set_on_the_way(check, start):
    for name in (".bashrc", ".bashrc.env"):
        Path(name).write_text("export SIZE=4096\n")
    assert check(f"{start} python train.py", name="run.sh").code == 1


@pytest.mark.parametrize(
    "start",
    [
        "aws s3 cp s3://bucket/%s.py .;",
        "gsutil cp gs://bucket/a.py %s.py;",
        "mkdir -p other; conf=. other=other; scp -r host:code $%s;",
        "hf download me/code %s.py --local-dir .;",
        "rm -f %s.py;",
        "python -c \"open('%s.py', 'w').write('size = 64')\";",
        "docker run -v $PWD/large.py:/work/%s.py image",
    ],
)
def test_a_module_that_is_replaced(check, start):
    Path("train.py").write_text(f"{OPENING}from conf import size{SIZED}")
    assert [check(f"{start % each} python train.py", name="run.sh").code == 0 for each in ("other", "conf")] == [
        True,
        False,
    ]


@pytest.mark.parametrize(("text", "is_small"), [("other = 4096", True), ("size = 4096", False)])
@pytest.mark.parametrize("magic", ["%run", "%run -i"])
def test_run_leaves_its_variables_in_the_notebook(check, magic, text, is_small):
    Path("more.py").write_text(text)
    assert (check(notebook(OPENING, "size = 1", f"{magic} more.py", SIZED), name="train.ipynb").code == 0) == is_small


@pytest.mark.parametrize(
    ("code", "small", "large"),
    [
        ("import os, environs\nenvirons.Env().%s()\nsize = int(os.getenv('SIZE', 1))", "dump", "read_env"),
        ("import conf, runpy\n%s('tweak.py')\nsize = conf.size", "print", "runpy.run_path"),
        (
            "c = {'n': 1}\nclass A:\n    def __init_subclass__(cls): c['n'] = cls.n\n"
            "class B(%s):\n    n = 64\nsize = c['n']",
            "object",
            "A",
        ),
        ("size = 1\nbank = torch.load('%s')", "small.pt", "large.pt"),
        ("size = 1\nbank = torch.load('%s')", "out/training_args.bin", "absent.pt"),
        ("size = 1\nbank = torch.load('large.pt', map_location='cpu').to(%s)", "torch.float16", "'cuda'"),
        ("import safetensors.torch\nsize = 1\nsafetensors.torch.load_file('large.pt', device='%s')", "cpu", "cuda"),
        ("import numpy\nsize = 1\nbank = torch.from_numpy(numpy.load('a.npy'))%s", "", ".cuda()"),
        (
            "c = {'n': 1}\nclass Meta(type):\n    def __init__(cls, *_): c['n'] = cls.n\n"
            "class B(%s):\n    n = 64\nsize = c['n']",
            "object",
            "metaclass=Meta",
        ),
        ("import conf\n__import__(%s)\nsize = conf.size", "'json'", "'tweak'"),
        ("import conf, importlib\nimportlib.import_module(%s)\nsize = conf.size", "'json'", "input()"),
        (
            "import importlib.util\nimportlib.util.find_spec('tweak').%s(None)\nsize = 1",
            "loader.is_package",
            "loader.exec_module",
        ),
        ("import os, rootutils\nrootutils.setup_root('.', dotenv=%s)\nsize = int(os.getenv('SIZE', 1))", False, True),
        (f"import boto3\nboto3.client('s3').%s_file('b', 'key', 'c.json')\n{READS}", "upload", "download"),
        (f"import huggingface_hub as hub\nhub.hf_hub_download('a/b', 'c.json'%s)\n{READS}", "", ", local_dir='.'"),
        ("import jax\nsize = 1\njax.%s(8)", "tree_util.tree_leaves", "numpy.zeros"),
        ("size = 1\nscorer = torch.jit.load('%s')", "small.pt", "large.pt"),
        (
            f"import urllib.request\nurllib.request.urlretrieve('https://example.com/a', '%s.json')\n{READS}",
            "data",
            "c",
        ),
        ("import faiss\nsize = 1\nfaiss.%s(None)", "read_index", "index_cpu_to_all_gpus"),
        ("import llama_cpp\nsize = 1\nllama_cpp.Llama('a.gguf', n_gpu_layers=%s)", 0, -1),
        (
            "import onnxruntime as ort\nsize = 1\nort.InferenceSession('a', providers=['%sExecutionProvider'])",
            "CPU",
            "CUDA",
        ),
    ],
    ids=range(21),
)
def test_before_training(code, small, large):
    Path("c.json").write_text('{"n": 1}')
    Path("tweak.py").write_text("import conf\nconf.size = 64")
    Path(".env").write_text("SIZE=64")
    Path("small.pt").write_bytes(b"0")
    with Path("large.pt").open("wb") as file:
        file.truncate(2**30)
    assert [fits(OPENING + code % each + SIZED) for each in (small, large)] == [True, False]


@pytest.mark.parametrize(
    ("kept", "is_small"),
    [("loss.detach()", True), ("logits.detach().cpu()", True), ("logits.detach()", False), ("logits", False)],
)
def test_a_loop_that_keeps_its_logits(kept, is_small):
    loop = f"""
model.cuda()
optimizer, seen = torch.optim.AdamW(model.parameters()), []
for row in torch.utils.data.DataLoader(data, batch_size=1):
    batch = tok(row['q'], max_length=64, truncation=True, return_tensors='pt')
    output = model(**batch, labels=batch['input_ids'])
    output.loss.backward()
    optimizer.step()
    seen.append(output.{kept})
"""
    assert fits(OPENING + loop) == is_small


@pytest.mark.parametrize(
    ("command", "is_small"),
    [
        ("tar xzf release.tgz", False),
        ("unzip -o release.zip", False),
        ("tar tzf release.tgz", True),
        ("tar -xzf release.tgz -C data", True),
        ("unzip release.zip -d data", True),
        pytest.param(
            "unzip -o absent.zip",
            False,
            marks=pytest.mark.xfail(strict=True, reason="An archive that is not here is taken to hold only data."),
        ),
    ],
)
def test_an_archive_that_is_unpacked_over_the_project(check, command, is_small):
    Path("newer.py").write_text(f"{OPENING}size = 4096{SIZED}")
    with tarfile.open("release.tgz", "w:gz") as archive:
        archive.add("newer.py", "train.py")
    with zipfile.ZipFile("release.zip", "w") as archive:
        archive.write("newer.py", "train.py")
    assert (check(f"{command}\npython train.py", name="run.sh").code == 0) == is_small


@pytest.mark.parametrize(
    ("commands", "code"),
    [
        ("cd tools; git checkout v1; pip install -e .; cd ..; python train.py", 0),
        ("pushd tools; git checkout v1; popd; python train.py", 0),
        ("(cd tools && git checkout v1); python train.py", 0),
        ("git -C tools pull; python train.py", 0),
        ("cd tools; git checkout v1; python train.py", 1),
        ("git -C tools pull; cd tools; python train.py", 1),
        ("git -C tools pull; cd /content/tools; python train.py", 1),
        ("git -C tools pull; python /content/tools/train.py", 1),
        ("cd other; git pull; cd ..; python train.py", 1),
        ("cd tools; cd ..; git pull; python train.py", 1),
    ],
)
def test_git_in_a_clone(check, commands, code):
    assert check(f"git clone --depth 1 https://example.com/a/tools.git\n{commands}", name="run.sh").code == code


@pytest.mark.parametrize(
    ("start", "code"),
    [
        ("mpirun -np 1 -x PATH -x SIZE=2 --bind-to none -mca pml ob1", 0),
        ("mpirun -np 1 -x SIZE=4096", 1),
        ("SIZE=4096 mpirun -np 1 -x SIZE", 1),
        ("mpiexec -n 1 -genv SIZE 4096", 1),
        ("mpirun -np 8", 1),
        ("mpirun -x PATH", 1),
    ],
)
def test_mpi(check, start, code):
    assert check(f"{start} python train.py", name="run.sh").code == code


@pytest.mark.parametrize(
    "code",
    [
        "model.generate(**prompt, max_new_tokens=%d)",
        "model.generate(**prompt, max_new_tokens=None, max_length=%d)",
        "model.generation_config.max_new_tokens = %d\nmodel.generate(**prompt)",
        "model.generate(**prompt, max_new_tokens=%d)\nmodel.generate(**prompt, max_new_tokens=3000)",
    ],
)
def test_a_long_answer_to_one_prompt(code):
    text = f"{OPENING}size = 1{SIZED}prompt = tok('Hi', return_tensors='pt')\n"
    assert [fits(text + code % each) for each in (4096, 200_000)] == [
        True,
        False,
    ]


@pytest.mark.parametrize("use", ["%s)('Hi')", ")('Hi', %s)"])
@pytest.mark.parametrize(
    ("key", "small", "large"), [("max_new_tokens", 4096, 200_000), ("batch_size", 1, 512), ("num_beams", 1, 512)]
)
def test_the_keywords_of_a_pipeline(use, key, small, large):
    text = f"{OPENING}size = 1{SIZED}transformers.pipeline('text-generation', model, "
    assert [fits(text + use % f"{key}={each}") for each in (small, large)] == [True, False]
