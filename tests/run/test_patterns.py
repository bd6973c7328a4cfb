"""No pattern of LoRA targets takes long or much memory."""

import resource
import subprocess
import sys

import pytest

from vramfit.options.patterns import full_matches


def test_a_pattern_matches_whole_names_and_may_look_ahead():
    names = ["layers.1.q_proj", "layers.12.q_proj", "visual.12.q_proj", "layers.12.q_proj.bias"]
    assert full_matches(r"(?!visual).*\.\d{2}\.q_proj", names) == {"layers.12.q_proj"}


def _cap():
    resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("(.*)*(.*)*(.*)*x", "matches no module|takes over"),
        (r"(.|.|..)*(.*)*\2\1\d", "takes over"),
        ("((a{2000}){2000}){2000}", "over the limit"),
        ("(" * 5000 + ")" * 5000, "not a regular expression"),
        ("(q_proj", "not a regular expression"),
    ],
    ids=["nested", "backtracking", "counted", "deep", "unclosed"],
)
def test_a_hostile_pattern_is_refused(pattern, cause):
    command = [sys.executable, "-m", "vramfit", "explain", "google/gemma_2b", "--gpu", "L4", "--lora-targets", pattern]
    done = subprocess.run(command, capture_output=True, text=True, timeout=30, preexec_fn=_cap)
    assert done.returncode == 2 and any(each in " ".join(done.stderr.split()) for each in cause.split("|"))
