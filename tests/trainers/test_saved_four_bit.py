"""A checkpoint that bitsandbytes saved loads in 4 bits, whether or not the file asks for that."""

import pytest

MODEL = "unsloth/Qwen2.5-7B-Instruct-bnb-4bit"
FILES = {
    "trl": f"model_name_or_path: {MODEL}\nuse_peft: true\ndtype: bfloat16\nper_device_train_batch_size: 1",
    "llamafactory": f"model_name_or_path: {MODEL}\nstage: sft\nfinetuning_type: lora\ntemplate: qwen\nbf16: true",
    "axolotl": f"base_model: {MODEL}\nadapter: lora\nlora_r: 16\nlora_target_linear: true\nmicro_batch_size: 1",
}


@pytest.mark.parametrize("trainer", FILES)
def test_a_file_needs_no_quantization_key(vramfit, tmp_path, trainer):
    (tmp_path / "train.yaml").write_text(FILES[trainer], encoding="utf-8")
    run = vramfit(f"check --gpu H100 --from {trainer} --format json", tmp_path / "train.yaml").json["run"]
    assert (run["method"], run["quant"], run["double_quant"]) == ("qlora", "nf4", True)


@pytest.mark.parametrize(("trainer", "quant"), [("trl", "nf4"), ("unsloth", None)])
def test_only_unsloth_swaps_the_checkpoint_for_plain_lora(vramfit, trainer, quant):
    assert (
        vramfit(f"explain {MODEL} --gpu H100 --method lora --trainer {trainer} --format json").json["run"]["quant"]
        == quant
    )
