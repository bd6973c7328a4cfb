from pathlib import Path

import pytest

from vramfit.errors import VramfitError
from vramfit.trainers.axolotl.deepspeed import STOCK_DEEPSPEED

LORA = "adapter: lora; lora_r: 24; lora_target_linear: true; micro_batch_size: 3; sequence_len: 768; deepspeed: "


@pytest.mark.parametrize(
    ("path", "strategy", "offload"),
    [
        ("/workspace/axolotl/deepspeed_configs/zero2.json", "zero2", "optimizer"),
        ("deepspeed_configs/zero1.json", "zero1", None),
        ("./deepspeed_configs/zero3_bf16_cpuoffload_all.json", "zero3", "all"),
    ],
)
def test_axolotls_files_are_known_by_name(read, path, strategy, offload):
    file = read("axolotl", LORA + path)
    assert (file.job.run.strategy, file.reading.options.get("cpu_offload")) == (strategy, offload)
    assert f"taken to be Axolotl's {Path(path).name}" in " ".join(file.warnings)


@pytest.mark.parametrize("path", STOCK_DEEPSPEED)
def test_each_is_read_whole(read, path):
    file = read("axolotl", LORA + path, gpus=2)
    assert file.reading.too_low == ["compile"] * ("compile" in path)
    assert "not among" not in " ".join(file.warnings)


def test_a_file_that_is_there_comes_first(read):
    Path("deepspeed_configs").mkdir()
    Path("deepspeed_configs/zero2.json").write_text('{"zero_optimization": {"stage": 1}}', encoding="utf-8")
    assert read("axolotl", LORA + "deepspeed_configs/zero2.json").job.run.strategy == "zero1"


def test_a_flag_changes_it(read):
    run = read("axolotl", LORA + "deepspeed_configs/zero2.json", strategy="zero3", gpus=2).job.run
    assert (run.strategy, run.cpu_offload) == ("zero3", "optimizer")


@pytest.mark.parametrize(
    ("trainer", "body"),
    [("axolotl", LORA + "my_deepspeed_configs/zero2.json"), ("trl", "deepspeed: deepspeed_configs/zero2.json")],
)
def test_no_other_file_is_guessed(read, trainer, body):
    with pytest.raises(VramfitError, match="no such file"):
        read(trainer, body)
