"""Whatever the text, the readers give an answer or a clear error."""

import ast
import random
from contextlib import suppress
from pathlib import Path

import pytest

from tests.scripts.test_commands import TRL
from tests.scripts.test_python import LOADS, TRAINS, UNSLOTH
from vramfit.errors import VramfitError
from vramfit.gpus.capacity import capacity_for
from vramfit.options.declared import parse_options
from vramfit.readers.scripts.opening import open_script
from vramfit.readers.scripts.python.interpreter import Interpreter
from vramfit.readers.scripts.python.machine import Library
from vramfit.readers.scripts.script_file import Request
from vramfit.readers.scripts.source import Source
from vramfit.readers.scripts.values import plain_or

CARD = capacity_for("H100", None)
TUTORIALS = sorted(Path(__file__).with_name("tutorials").glob("*.py"))
SCRIPTS = [
    *(path.read_text(encoding="utf-8").replace('"tiny"', '"Qwen3-0.6B"').replace("./", "") for path in TUTORIALS),
    f"{LOADS}n = 1\ntokenizer.add_tokens(['a'])\nmodel.resize_token_embeddings(len(tokenizer), 8){TRAINS}",
    UNSLOTH + "GRPOTrainer(model, [f], GRPOConfig(max_prompt_length=9, max_completion_length=8, beta=0)).train()",
]
ODD = ["None", "-1", "''", "[]", "{}", "1.5", "x", "f(x)", "model", "True", "[[0]]", "{1: x}", "10**30", "lambda: 0"]
SHELL = [
    *(*TRL.split(), TRL, TRL, "torchrun --nproc_per_node", "accelerate launch", "--config_file", "--num_processes"),
    *("$X", '"$X"', "${X:-2}", "X=3", "X+=", "X=(", ")", "$((X*2))", "$((", "'", '"', "\\", "\n", ";", "|", "<<E", "#"),
    *("if", "fi", "for", "export", "cd", "--max_length", "--config", "--", "=", "0", "axolotl train", "python", "a.py"),
]


def opens(name, text):
    Path(name).write_text(text, encoding="utf-8")
    with suppress(VramfitError):
        return bool(open_script(Path(name), Request(parse_options({"gpu": "H100"}), "bf16"), CARD))
    return False


def mutated(text, draw):
    """With one to three expressions swapped for odd ones, or for others of its own."""
    tree = ast.parse(text)
    nodes = [each for each in ast.walk(tree) if isinstance(each, ast.expr) and not isinstance(each, ast.FormattedValue)]
    read = [each for each in nodes if not isinstance(getattr(each, "ctx", None), ast.Store)]
    chosen, others = draw.sample(read, draw.randint(1, 3)), [*ODD, *map(ast.unparse, draw.sample(nodes, 8))]

    class Swap(ast.NodeTransformer):
        def visit(self, node):
            return ast.Name(f"({draw.choice(others)})") if node in chosen else self.generic_visit(node)

    with suppress(ValueError):  # within an f-string
        return ast.unparse(Swap().visit(tree))
    return text


@pytest.mark.parametrize("seed", range(3))
def test_a_mangled_script(seed):
    draw = random.Random(seed)
    assert 20 < sum(opens("train.py", mutated(draw.choice(SCRIPTS), draw)) for _ in range(150)) < 150


def test_a_mangled_command():
    draw = random.Random(0)
    assert 10 < sum(opens("run.sh", " ".join(draw.choices(SHELL, k=draw.randint(1, 9)))) for _ in range(600)) < 600


def expression(draw, depth):
    if not depth:
        return draw.choice(["0", "1", "2", "7", "-3", "2.5", "True"])
    a, b, c = (expression(draw, draw.randrange(depth)) for _ in range(3))
    operator = draw.choice(["+", "-", "*", "//", "/", "%", "<", "==", ">=", "and", "or"])
    forms = [f"{a} {operator} {b}"] * 4 + [f"{a} if {b} else {c}", f"max({a}, {b})", f"[{a}, {b}][1]", f"not {a}"]
    return f"({draw.choice([*forms, f'int({a})', f'{a} < {b} <= {c}'])})"


def test_arithmetic_agrees_with_python():
    draw, compared = random.Random(0), 0
    for text in (expression(draw, 4) for _ in range(500)):
        source = Source(Path("a.py"), f"x = {text}")
        interpreter = Interpreter(source, Library(), {})
        interpreter.run(source, ast.parse(source.text))
        with suppress(ZeroDivisionError):
            assert eval(text) == plain_or(interpreter.main.fields["x"]), text
            compared += 1
    assert compared > 400
