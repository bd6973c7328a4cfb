"""The app, through Textual's pilot."""

import json
import os
import select
import shlex
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from vramfit import estimate
from vramfit.configurator import screen
from vramfit.configurator.fields import FIELDS
from vramfit.units import GIB

FORM = 35  # columns
OLDER = {
    **{"n_embd": 256, "vocab_size": 4000, "max_length": 128, "n_head": 4, "n_layer": 3},
    **{"dropout": 0.1, "dataset_size_gb": 2.5, "batch_size": 6},
}


def test_everything_is_in_view_and_in_reach_at_80_by_24(drive):
    async def script(user):
        assert all(field.label in user.sees(0, FORM) for field in FIELDS.values())
        assert all(name in user.sees(FORM) for name in ("Fits", "loading the model", "free on the card"))
        assert all(word in user.lines[-1] for word in ("Open", "Save", "Print command", "Quit"))
        reached = []
        for _ in FIELDS:
            await user.pilot.press("down")
            reached.append(user.app.focused.id)
        assert reached == list(FIELDS)
        await user.press("pagedown")
        assert "Holds for" in user.sees(FORM)

    drive(script, gpu="4090")


def test_the_estimate_follows_each_keystroke(drive):
    async def script(user):
        await user.go_to("batch_size")
        for key, batch, verdict in (("2", 2, "Fits"), ("4", 24, "Does not fit"), ("backspace", 2, "Fits")):
            await user.press(key)
            expected = estimate("google/gemma_2b", gpu="4090", batch_size=batch)
            # The form does not make a keystroke wait for the search of a shorter length.
            assert user.form.estimate == replace(expected, longest_fitting_len=None, made_from=expected.workings)
            assert user.sees(FORM).startswith(verdict)
            assert f"backward through the loss {expected.peak_bytes / GIB:.2f} ━" in user.sees(FORM)
        await user.go_to("method")
        await user.press("right", "down", "down", "8", "down", "left", "down", "down", "enter")
        await user.press(*"sgd", "enter")
        options = {"method": "lora", "lora_r": 8, "dtype": "fp32", "optimizer": "sgd"}
        assert user.form.estimate == estimate("google/gemma_2b", gpu="4090", batch_size=2, **options)

    drive(script, gpu="4090")


def test_typing_goes_on_during_an_estimate_and_the_latest_form_wins(drive, monkeypatch):
    gate, batches, assess = threading.Event(), [], screen.assess

    def held(job):
        batches.append(job.run.batch_size)
        assert gate.wait(60)
        return assess(job)

    async def script(user):
        monkeypatch.setattr(screen, "assess", held)
        await user.go_to("batch_size")
        await user.pilot.press(*"1234")
        assert "Batch size 1234" in user.sees(0, FORM)
        gate.set()
        await user.press()
        assert (batches, user.form.estimate.run.batch_size) == ([1, 1234], 1234)

    drive(script)


def test_searching_for_a_preset_a_model_and_a_card(drive):
    async def script(user):
        await user.enter("batch_size", "3")
        await user.go_to("model")
        await user.press("g")
        await user.press(*"pt2 med")
        assert "GPT-2 Medium" in user.sees() and "GPT-2 Large" not in user.sees()
        await user.press("enter")
        assert user.form.estimate == estimate("gpt2-medium", batch_size=3)
        assert user.form.estimate.run.method == "full" and user.form.rows["lora_r"].disabled
        await user.press("enter")
        await user.press(*"zz", "enter")
        assert "Nothing matches" in user.sees()
        await user.press("ctrl+u", *"4b qwen3-4", "enter")
        await user.go_to("gpu")
        await user.press("l")
        await user.press("4", "enter")
        assert user.form.estimate.run.gpu == "L4" and user.form.estimate.run.method == "qlora"
        assert user.form.estimate.model.startswith("Qwen/Qwen3-4B")

    drive(script)


def test_a_wrong_field_says_why_in_place_and_the_estimate_stays(drive):
    async def script(user):
        for field, wrong, right, said in (
            ("model_dim", "7", "2048", "Width 7 8 heads do not divide 7: each takes an equal slice"),
            ("batch_size", "[/x]", "", "Batch size [/x] use a whole number"),
            ("more", "[b]=1", "", "Unknown option '[b]'"),
            ("more", "gpus=2 strategy=single", "", "--strategy single contradicts"),
        ):
            await user.go_to(field)
            before = user.form.estimate
            user.app.focused.value = wrong
            await user.press()
            await user.pilot.pause()
            assert said in user.sees(0, FORM)
            assert user.form.estimate is before and "last good estimate" in user.sees(FORM)
            user.app.focused.value = right
            await user.press()
            assert "last good" not in user.sees() and not user.form.rows[field].problem
        await user.enter("num_layers", "")
        await user.press("down", "ctrl+s")
        assert "Correct the Layers row" in user.sees() and user.app.focused.id == "num_layers"

    drive(script, gpu="T4")


def test_a_bug_in_the_estimate_does_not_lose_the_form(drive, monkeypatch):
    async def script(user):
        monkeypatch.setattr(screen, "assess", lambda job: 1 / 0)
        await user.enter("batch_size", "2")
        assert "Batch size 2 This is a bug in vramfit: ZeroDivisionError" in user.sees(0, FORM)

    drive(script)


def test_a_design_is_saved_as_a_model_with_its_options(drive):
    async def script(user):
        await user.enter("num_layers", "5")
        await user.enter("batch_size", "7")
        await user.press("ctrl+s")
        await user.press("enter")
        assert "Saved vramfit.json" in user.sees()

    app = drive(script, gpu="T4", trainer="trl")
    saved = estimate("vramfit.json")
    assert saved == app.form.estimate
    assert (saved.run.batch_size, saved.run.gpu, saved.run.trainer) == (7, "T4", "trl")
    assert json.loads(Path("vramfit.json").read_text())["num_layers"] == 5


def test_saving_asks_before_it_overwrites_and_a_failure_loses_nothing(drive, monkeypatch):
    Path("a.json").write_text("precious")

    def disk_full(*_):
        raise OSError(28, "No space left on device")

    async def script(user):
        await user.answer("ctrl+s", "a.json", "enter")
        assert "Overwrite a.json?" in user.sees()
        await user.press("n")
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", disk_full)
            await user.answer("ctrl+s", "a.json", "y")
        assert "No space left" in user.sees()
        assert (os.listdir(), Path("a.json").read_text()) == (["a.json"], "precious")
        await user.answer("ctrl+s", "x/a")
        assert "There is no folder x." in user.sees()
        await user.press("escape")
        await user.answer("ctrl+s", "a.json", "y")

    app = drive(script)
    assert estimate("a.json").peak_bytes == app.form.estimate.peak_bytes


def test_opening_a_broken_file_names_the_field_and_keeps_the_form(drive, vramfit):
    spec = vramfit("spec google/gemma_7b").json
    broken = {
        "num_layers is 'many'": json.dumps(spec | {"num_layers": "many"}),
        "--batch-size 0": json.dumps(spec | {"run": {"batch_size": 0}}),
        "--gpu 'Voodoo'": json.dumps(spec | {"run": {"gpu": "Voodoo"}}),
        "n_head (5)": json.dumps(OLDER | {"n_head": 5}),
        "line 1": "{",
    }

    async def script(user):
        await user.enter("batch_size", "9")
        before = user.form.texts, user.form.estimate
        await user.press("ctrl+o")
        await user.press("b")
        for said, document in broken.items():
            Path("b").write_text(document)
            await user.press("enter")
            assert said in user.sees(3, 77) and (user.form.texts, user.form.estimate) == before

    drive(script)


def older_file_survives(drive, path):
    document = json.loads(Path(path).read_text())

    async def script(user):
        await user.press("ctrl+o")
        user.app.focused.value = str(path)
        await user.press("enter")
        assert user.form.estimate == estimate(path)
        assert f"{document['dataset_size_gb']:.2f} GiB of host RAM" in user.sees(FORM)
        await user.answer("ctrl+s", "new")

    drive(script)
    before, after = estimate(path), estimate("new")
    assert (after.run.method, after.run.batch_size) == ("full", document["batch_size"])
    assert (after.run, after.peaks, after.host_bytes) == (before.run, before.peaks, before.host_bytes)
    assert json.loads(Path("new").read_text())["dataset_size_gb"] == document["dataset_size_gb"]


def test_an_older_configurators_file(drive):
    Path("old.json").write_text(json.dumps(OLDER))
    older_file_survives(drive, "old.json")


def test_the_original_configurators_file(drive, shared):
    older_file_survives(drive, shared / "data/older-formats/configurator.json")


def test_a_full_length_run_follows_the_models_length_and_quitting_asks(drive):
    Path("old.json").write_text(json.dumps(OLDER))

    async def script(user):
        await user.enter("max_length", "300")
        assert user.form.estimate.run.sequence_len == 300
        await user.press("ctrl+q")
        assert "Your changes to old.json are not saved" in user.sees()
        await user.press("n")
        assert user.app.return_code is None
        await user.press("ctrl+q")
        await user.pilot.press("y")

    assert drive(script, "old.json").return_code == 0


def test_the_printed_command_gives_the_same_estimate(drive, vramfit):
    async def script(user):
        await user.enter("model_dim", "1024")
        await user.press("ctrl+p")

    app = drive(script, gpu="RTX 4090", lora_targets="q_proj v_proj", versions="transformers=4.48 trl=0.13")
    program, *words = shlex.split(app.return_value)
    found = vramfit("", *words, "--format", "json").json
    assert program == "vramfit" and "mlp_dim=8192" in words
    assert found["peaks"] == app.form.estimate.peaks and found["run"]["lora_targets"] == ["q_proj", "v_proj"]


def test_without_a_terminal_it_points_to_explain(vramfit):
    result = vramfit("configure")
    assert (result.code, result.out) == (2, "") and "vramfit explain" in result.err


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_in_a_terminal_the_command_is_printed_on_the_way_out():
    import pty

    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "vramfit", "configure", "gpt2-small", "-b", "2", "--set", "num_layers=2"]
    environment = os.environ | {"TERM": "xterm", "LINES": "24"}
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment)
    os.close(theirs)

    def read_until(wanted):
        seen = b""
        while wanted not in seen:
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 4096)

    try:
        read_until(b"Peaks")
        os.write(ours, b"\x10")  # Ctrl+P
        read_until(b"vramfit explain gpt2-small --set num_layers=2 --method full --batch-size 2\r\n")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours)
