"""OmegaConf, Hydra and dicts with attributes, against the real libraries."""

import random

import pytest
import yaml

from tests.scripts.recording import UNKNOWN, compare, read, run, write

VALUES = [1, 64, "1e-4", "text", None, True, [1, "b"], "${size}", "${.bs}", "x${size}y", "${train.bs}", "???", {}]
WORDS = ["64", "1e-4", "no", "true", "null", "[1,b]", "'8'", "010", "a/b-1.5", "${size}", "1.", "1_000"]
KEYS = ["size", "bs", "train.bs", "train.len", "model.bs", "model.len", "model.lora.bs", "data.len"]
SHOW = "record(*[OmegaConf.select(cfg, key, default='absent') for key in {}])"
STEPS = [
    "cfg = OmegaConf.merge(cfg, OmegaConf.load('b.yaml'))",
    "cfg = OmegaConf.merge(cfg, OmegaConf.from_cli())",
    "cfg.train.bs = 7",
    "cfg['size'] = 9",
    "cfg.model = {'len': '${size}'}",
    "OmegaConf.update(cfg, 'model.lora', {'bs': 3})",
    "other = cfg.copy(); other.train.bs = 11",
    "part = cfg.train; part.len = 13",
    "record(cfg.get('bs', 5), cfg.train.get('len'), 'bs' in cfg.train, bool(cfg.train))",
    "record(dict(**cfg.train).get('bs'))",
    "plain = {'bs': 0}; plain.update(cfg.train); record(plain['bs'])",
    "record(OmegaConf.to_container(cfg))",
    "cfg = OmegaConf.create(OmegaConf.to_container(cfg, resolve=True))",
]


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def section(chance):
    return {key: chance.choice(VALUES[:-1]) for key in ("bs", "len") if chance.random() < 0.7}


def settings(chance):
    return {"size": chance.randrange(9), "train": {"bs": 2} | section(chance), "model": section(chance)}


def omegaconf_cases(count):
    for chance in map(random.Random, range(count)):
        lines = ["from omegaconf import OmegaConf", "cfg = OmegaConf.load('a.yaml')", *chance.sample(STEPS, 4)]
        files = {name: yaml.safe_dump(settings(chance)) for name in ("a.yaml", "b.yaml")}
        write(files | {"train.py": "\n".join([*lines, SHOW.format(chance.sample(KEYS, 3))])})
        yield [f"{chance.choice(KEYS)}={chance.choice(WORDS)}" for _ in range(chance.randrange(3))]


def hydra_cases(count):
    groups = [{"model": "a"}, {"optional data": "absent"}, "common", {"train@data": "b"}, {"train": "a"}, "_self_"]
    choices = ["model=b", "train=b", "+trial=a", "~model", "model/lora=b", "hydra.run.dir=out", "~size"]
    for chance in map(random.Random, range(count)):
        files = {f"{group}/{name}": section(chance) for group in ("model", "train", "model/lora") for name in "ab"}
        files["model/a"]["defaults"] = chance.sample([{"lora": "a"}, "b", "_self_"], chance.randrange(4))
        files["main"] = settings(chance) | {"defaults": chance.sample(groups, chance.randrange(3, 7))}
        files["trial/a"] = settings(chance) | {"defaults": chance.choice([[], [{"override /model": "b"}]])}
        files["common"] = settings(chance)
        headers = {"trial/a": "# @package _global_\n", "train/b": chance.choice(["", "# @package model.lora\n"])}
        write({f"conf/{name}.yaml": headers.get(name, "") + yaml.safe_dump(each) for name, each in files.items()})
        script = f"""
            import hydra, sys
            from omegaconf import OmegaConf
            with hydra.initialize("conf", version_base=None):
                cfg = hydra.compose("main", sys.argv[1:])
            record(OmegaConf.to_container(cfg))
            {SHOW.format(chance.sample(KEYS, 2))}
        """
        write({"train.py": script})
        changes = [f"++{chance.choice(KEYS)}={chance.choice(WORDS)}" for _ in range(chance.randrange(3))]
        yield [*chance.sample(choices, chance.randrange(3)), *changes]


@pytest.mark.slow
def test_generated_programs_agree_with_omegaconf():
    pytest.importorskip("omegaconf")
    ran, known = compare(omegaconf_cases(300))
    assert known > 0.85 * ran > 400


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*_self_")
def test_generated_trees_agree_with_hydra():
    pytest.importorskip("hydra")
    ran, known = compare(hydra_cases(120))
    assert known > 0.85 * ran > 100


MAIN = """
    import hydra
    from dataclasses import dataclass
    from hydra.core.config_store import ConfigStore
    @dataclass
    class Schema:
        length: int = 512
    ConfigStore.instance().store(name="schema", node=Schema)
    @hydra.main(config_path="conf", config_name="main", version_base=None)
    def main(cfg):
        record(cfg.train.bs, cfg.length, hydra.utils.instantiate(cfg.made, extra=2))
    main()
"""
TREE = {
    "conf/main.yaml": "defaults: [schema, train: small, _self_]\nmade: {_target_: kit.total, bs: '${train.bs}'}",
    "conf/train/small.yaml": "bs: 1",
    "conf/train/large.yaml": "\nbs: 64",
    "kit.py": "def total(bs, extra):\n    return bs * extra",
}


@pytest.mark.parametrize(
    ("words", "values", "place"),
    [
        ("", [1, 512, 2], "conf/train/small.yaml, line 1"),
        ("train=large length=8", [64, 8, 128], "conf/train/large.yaml, line 2"),
        ("--config-name main train.bs=4", [4, 512, 8], "the command, line 1"),
        ("-m train.bs=4,64", [UNKNOWN, 512, UNKNOWN], "the command, line 1"),
        ("train=absent", [UNKNOWN] * 3, None),
        ("--config-dir more", [UNKNOWN] * 3, None),
    ],
)
def test_hydras_main_is_called_with_its_config(words, values, place):
    write(TREE | {"train.py": MAIN})
    found = read(words.split())
    assert found.values == values
    assert place in (None, found.places[0].place)
    assert not found.world.doubts()


@pytest.mark.parametrize(
    "code",
    [
        "cfg = OmegaConf.merge(cfg, OmegaConf.load('absent.yaml'))",
        "cfg = OmegaConf.merge(other.load(), {'train': {'len': 1}})",
        "other.change(cfg)",
        "cfg.train.bs = '${eval:2*32}'",
        "cfg.train.bs = '${.bs}'",
        "cfg.train[other.key()] = 64",
    ],
)
def test_what_omegaconf_does_unseen_is_unknown(code):
    start = "import other\nfrom omegaconf import OmegaConf\ncfg = OmegaConf.create({'train': {'bs': 1}})\n"
    write({"train.py": f"{start}{code}\nrecord(cfg.train.bs)"})
    assert read().values == [UNKNOWN]


@pytest.mark.parametrize(
    "definition",
    [
        "from easydict import EasyDict as D",
        "class D(dict):\n    __getattr__ = dict.get\n    __setattr__ = dict.__setitem__",
        "class D(dict):\n    def __init__(self, *a, **k):\n        super().__init__(*a, **k)\n"
        "        self.__dict__ = self",
        "class D(dict):\n    def __getattr__(self, key):\n        try:\n            return self[key]\n"
        "        except KeyError:\n            raise AttributeError(key)\n"
        "    def __setattr__(self, key, value):\n        self[key] = value",
    ],
)
def test_a_dict_with_attributes(definition):
    if "easydict" in definition:
        pytest.importorskip("easydict")
    use = "d = D({'bs': 1}, n=2); d.bs = 64; d['m'] = 3; d.update(n=4)\n"
    write({"train.py": f"{definition}\n{use}record(d['bs'], d.m, d.n, getattr(d, 'x', 5), dict(**d), bool(D()))"})
    assert read().values == run() != []


def test_a_subclass_of_dict_that_unknown_code_was_given_is_unknown():
    write({"train.py": "import other\nclass D(dict): pass\nd = D(bs=1); other.use(d); record(d.bs, d['bs'])"})
    assert read().values == [UNKNOWN] * 2
