"""Every fix that is offered works, and the limits are exact."""

import random
from pathlib import Path

import pytest

from benchmarks.trainer_files import launch_words, training_files
from tests.trainers.conftest import MODEL, OPENINGS
from vramfit.estimator import assess
from vramfit.files import forget_inputs
from vramfit.options.declared import RUN_OPTIONS, parse_options
from vramfit.readers.changes import as_flags
from vramfit.readers.training_file import open_training_file
from vramfit.search.fixes.adjustments import sharding_adjustments
from vramfit.search.fixes.finder import advise

ZERO = "deepspeed: {train_micro_batch_size_per_gpu: auto, zero_optimization: {stage: 2, reduce_bucket_size: auto}}"
_ARGUMENTS = [
    [f"per_device_train_batch_size: {size}" for size in (1, 6, 8)],
    ["", "gradient_accumulation_steps: 5"],
    ["", "eval_strategy: steps"],
    ["", "optim: adamw_torch", "neftune_noise_alpha: 5", "full_determinism: true"],
]
# One line of each list makes a file.
CHOICES = {
    "trl": [
        *_ARGUMENTS,
        ["", "use_peft: true; lora_r: 64", "use_peft: true; load_in_8bit: true; lora_modules_to_save: [lm_head]"],
        ["", "dtype: bfloat16; gradient_checkpointing: false; attn_implementation: eager"],
        ["", "max_length: 4000  # long", "beta: 0.1"],
        ["", "", ZERO, "fsdp: true"],
    ],
    "axolotl": [
        ["", "micro_batch_size: 4", "micro_batch_size: 2; batch_size: 6"],
        ["", "adapter: lora; lora_r: 128; lora_target_linear: true"],
        ["sequence_len: 2048", "sequence_len: 8192  # long; gradient_checkpointing: true", "rl: dpo"],
        ["", "val_set_size: 0.1; eval_steps: 9; eval_batch_size: 16"],
        ["", "", ZERO, "fsdp_version: 2; fsdp_config: {offload_params: false}"],
    ],
    "llamafactory": [
        *_ARGUMENTS,
        ["bf16: true", "bf16: true; finetuning_type: full", "quantization_bit: 4; double_quantization: false"],
        ["", "disable_gradient_checkpointing: true; flash_attn: disabled", "stage: dpo"],
        ["", "", ZERO],
    ],
}


def samples(run):
    return run.batch_size * run.grad_accum * run.gpus


def drawn(seed):
    chance, trainer = random.Random(seed), list(CHOICES)[seed % 3]
    body = "; ".join(filter(None, map(chance.choice, CHOICES[trainer])))
    flags = {"test_set_gpu_mem_capacity": chance.choice(["5GiB", "8GiB", "14GiB"])}
    flags |= {"gpus": 2} if "deepspeed" in body or "fsdp" in body else {}
    return trainer, body, flags | chance.choice([{}, {}, {"batch_size": 4}, {"versions": "trl=0.22"}, {"gpu": "T4"}])


def test_every_fix_written_and_checked_again_fits(saved):
    kinds, verdicts = set(), set()
    for seed in range(18):
        trainer, body, raw = drawn(seed)
        flags = parse_options(raw)
        file = open_training_file(Path(saved(trainer, body)), flags)
        before = assess(file.job)
        for fix in advise(before, file.vary).fixes if before.verdict != "fits" else ():
            if "trainer" in fix.options:  # that takes another file
                continue
            forget_inputs()
            file.save(Path("fixed.yaml"), fix.options)
            fixed = open_training_file(Path("fixed.yaml"), flags | fix.flags)
            after = assess(fixed.job)
            assert (after.verdict, after.peak_bytes) == (fix.verdict, fix.peak_bytes), (seed, fix)
            assert after.workings.survives
            assert fix.verdict == ("tight" if after.uncertain else "fits")
            assert samples(after.run) == samples(before.run) or ("gpus" in fix.options and fix.alters_result)
            learned = ("sequence_len", "lora_r", "method", "quant", "double_quant", "modules_to_save", "autocast")
            assert fix.alters_result or all(getattr(after.run, each) == getattr(before.run, each) for each in learned)
            kinds |= set(fix.options)
            verdicts.add(fix.verdict)
    assert verdicts == {"fits", "tight"}
    assert kinds >= {
        "batch_size",
        "checkpointing",
        "loss",
        "eval_batch_size",
        "method",
        "sequence_len",
        "strategy",
        "gpus",
    }


@pytest.mark.parametrize(
    "line",
    [
        f"{MODEL} --gpu T4 -b 6 -s 2048 --checkpointing false --attention eager",
        f"{MODEL} --gpu 4080 --method full --trainer axolotl -s 8192",
        "meta-llama/Llama-3.1-8B --gpu 4090 --method full --trainer trl",
        "google/gemma_2b --gpu T4 --trainer manual -s 4096",
    ],
)
def test_explains_fixes_hold_as_flags(vramfit, line):
    fixes = vramfit(f"explain {line} --format json").json["fixes"]
    assert fixes
    for fix in fixes:
        again = vramfit(f"explain {line} {as_flags(fix['flags'])} --format csv")
        assert again.code == 0 and f",{fix['peak_bytes']}," in again.out
        assert fix["settings"] or fix["launch"]


def test_the_mildest_batch_comes_first_in_the_trainers_keys(vramfit, saved):
    path = saved(
        "axolotl", "adapter: lora; lora_r: 8; gradient_checkpointing: true; sequence_len: 1024; micro_batch_size: 12"
    )
    answer = vramfit(f"check {path} --gpu 4080 --format json").json
    first, *others = answer["fixes"]
    assert first["settings"] == {"micro_batch_size": 6, "gradient_accumulation_steps": 2}
    marks = [fix["alters_result"] for fix in answer["fixes"]]
    assert marks == sorted(marks) and marks[-1] and others[0]["options"] == {"loss": "liger"}
    length = next(fix["settings"]["sequence_len"] for fix in others if "sequence_len" in fix["options"])
    assert [vramfit(f"check {path} --gpu 4080 --format csv -s {each}").code for each in (length, length + 128)] == [
        0,
        1,
    ]
    assert vramfit(f"check {path} --format csv --gpu", answer["smallest_gpu"]).code == 0
    assert any(each.startswith("A lower rank") for each in answer["will_not_help"])


def test_expandable_segments_are_offered_only_for_fragmentation(vramfit):
    line = "explain google/gemma_2b --format json --test-set-gpu-mem-capacity"
    fragmented, full = vramfit(f"{line} 8GiB").json, vramfit(f"{line} 2GiB").json
    assert fragmented["peak_bytes"] < 0.95 * fragmented["capacity_bytes"]
    assert {"expandable_segments": True} in [fix["options"] for fix in fragmented["fixes"]]
    assert {"expandable_segments": True} not in [fix["options"] for fix in full["fixes"]]
    assert any(each.startswith("Allocator settings") for each in full["will_not_help"])


def test_evaluation_alone_is_fixed_by_its_batch(vramfit, saved):
    path = saved("llamafactory", "per_device_train_batch_size: 1; eval_strategy: steps; bf16: true")
    answer = vramfit(f"check {path} --gpu 4080 --format json").json
    assert answer["peak_name"] == "evaluation"
    assert ["per_device_eval_batch_size"] in [list(fix["settings"]) for fix in answer["fixes"]]


def test_a_launchers_strategy_is_changed_in_its_own_keys(vramfit, saved):
    launcher = saved(None, "distributed_type: MULTI_GPU; num_processes: 4", "ddp.yaml")
    zero1 = saved(None, "distributed_type: DEEPSPEED; num_processes: 4; deepspeed_config: {zero_stage: 1}", "zero.yaml")
    line = f"check {saved('trl')} --model Qwen/Qwen2.5-3B-Instruct --gpu L4 --format json --accelerate"
    assert vramfit(line, launcher).json["fixes"][0]["settings"]["deepspeed"]["zero_optimization"]["stage"] == 3
    fix = next(fix for fix in vramfit(line, zero1).json["fixes"] if "strategy" in fix["options"])
    assert "deepspeed" not in fix["settings"] and "zero_stage: 3" in fix["launch"][0]


@pytest.mark.parametrize(
    ("trainer", "body"), [("trl", "use_peft: true"), ("axolotl", "val_set_size: 0.1; eval_steps: 5")]
)
def test_the_limits_are_exact(vramfit, saved, trainer, body):
    line = f"check {saved(trainer, body)} --gpu 4090"
    answer = vramfit(f"{line} --format json").json
    assert answer["fixes"] == []
    for flag, most in (("-s", answer["longest_sequence_len"]), ("-b", answer["largest_batch_size"])):
        assert [vramfit(f"{line} --format csv {flag} {each}").code for each in (most, most + 1)] == [0, 1]


def test_a_traced_run_gets_a_smaller_batch_that_holds(vramfit):
    pytest.importorskip("peft")
    line = (
        "explain HuggingFaceTB/SmolLM2-135M --set num_layers=2 --method lora --engine trace --padded --gpu 4060 -s 8192"
    )
    [fix] = vramfit(f"{line} -b 2 --format json").json["fixes"]
    assert fix["options"] == {"batch_size": 1, "grad_accum": 2}
    assert vramfit(f"{line} {as_flags(fix['flags'])} --format json").json["peak_bytes"] == fix["peak_bytes"]


def test_a_sharded_file_without_a_count_says_how_many_gpus_it_needs(vramfit, saved):
    name = saved("axolotl", "deepspeed: {zero_optimization: {stage: 3, reduce_bucket_size: auto}}")
    line = f"check {name} --test-set-gpu-mem-capacity 14GiB"
    answer = vramfit(f"{line} --format json").json
    gpus = answer["fewest_gpus"]
    assert [vramfit(f"{line} --gpus {each} --format csv").code for each in (gpus // 2, gpus)] == [1, 0]
    assert all(fix["options"].get("strategy", "zero3") == "zero3" for fix in answer["fixes"])
    outcome = vramfit(f"{line} --write out.yaml")
    assert "Does not fit on one GPU." in outcome.prose and f"check it with --gpus {gpus}" in outcome.prose
    assert "That is for one GPU" in " ".join(outcome.err.split())
    assert "Fits on one GPU." in vramfit(f"check {name} --gpu H100").prose


def test_truncation_is_no_harsher_than_the_harmless_changes_leave_it(vramfit, saved):
    name = saved("axolotl", "adapter: lora; lora_r: 4; sequence_len: 32768; gradient_checkpointing: true")
    line = f"check {name} --test-set-gpu-mem-capacity 4GiB --set max_length=32768"
    [fix] = [each for each in vramfit(f"{line} --format json").json["fixes"] if "sequence_len" in each["options"]]
    harmless = [f"{RUN_OPTIONS[name].flag}={value}" for name, value in fix["options"].items() if name != "sequence_len"]
    longest = vramfit(f"{line} -s 16 --format json", *harmless).json["longest_sequence_len"]
    assert fix["options"]["loss"] == "liger" and fix["options"]["sequence_len"] > 0.9 * longest


@pytest.mark.parametrize(
    ("trainer", "body", "change"),
    [
        ("trl", "beta: 0.1; sync_ref_model: true", {"dpo_reference": "precomputed"}),
        ("trl", "beta: 0.1; sync_ref_model: true", {"method": "lora"}),
        ("axolotl", "rl: dpo; fsdp_version: 2; fsdp_config: {offload_params: false}", {"method": "qlora"}),
        ("axolotl", "fsdp_version: 2; fsdp_config: {offload_params: false}", {"optimizer": "adamw_8bit"}),
        ("axolotl", "", {"strategy": "fsdp"}),
        ("axolotl", "optimizer: muon", {"strategy": "zero3"}),
        ("llamafactory", "use_unsloth: true", {"strategy": "zero3"}),
    ],
)
def test_no_change_is_offered_that_the_trainer_refuses(read, trainer, body, change):
    file = read(trainer, body)
    assert file.vary({"batch_size": 3}) and file.vary(change) is None


def test_a_change_to_zero3_brings_what_llamafactory_needs(read):
    variant = read("llamafactory", "finetuning_type: full; pure_bf16: true").vary({"strategy": "zero3"})
    assert (variant.settings["pure_bf16"], variant.settings["bf16"]) == (False, True)
    assert variant.settings["deepspeed"]["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"]
    assert variant.launch == ("export FORCE_TORCHRUN=1",)


@pytest.mark.parametrize(
    ("body", "offloads"),
    [("", True), ("optim: adafactor", False), ("fsdp: true", True), ("fsdp: true; optim: adamw_8bit", False)],
)
def test_offload_is_offered_only_where_the_optimizer_survives_it(read, body, offloads):
    adjustments = sharding_adjustments(read("trl", body).job, last_resort=True)
    assert (
        any(adjustment.at(adjustment.steps[0]).get("cpu_offload", "none") != "none" for adjustment in adjustments)
        == offloads
    )


def test_the_models_own_file_is_an_input_too(vramfit, saved):
    Path("mine.json").write_text(spec := vramfit(f"spec {MODEL}").out)
    assert vramfit(f"check {saved('trl')} --gpu T4 --model mine.json --write mine.json").code == 2
    assert vramfit(f"check {saved(None, 'base_model: mine.json')} --gpu T4 --html mine.json").code == 2
    assert Path("mine.json").read_text() == spec


def test_nothing_helps(vramfit, saved):
    outcome = vramfit(f"check {saved('trl')} --model meta-llama/Llama-3.1-405B --gpu T4 --write out.yaml")
    assert outcome.code == 1 and "No change that vramfit knows" in outcome.prose and "No known card" in outcome.prose
    assert "was not written" in outcome.err and not Path("out.yaml").exists()


def test_write_changes_only_the_fixs_lines(vramfit, saved):
    body = (
        "\n# adapters\nuse_peft: yes   # not full\nper_device_train_batch_size: '64'  # too many\nlearning_rate: 1e-4"
    )
    outcome = vramfit(f"check {saved('trl', body)} --gpu 4080 --write out.yaml")
    assert outcome.code == 1 and "Wrote out.yaml: Batch 16 with more accumulation." in outcome.err
    assert (
        Path("out.yaml").read_text()
        == OPENINGS["trl"] + body.replace("'64'", "16") + "\ngradient_accumulation_steps: 4\n"
    )
    assert vramfit("check out.yaml --gpu 4080 --write same.yaml").code == 0
    assert Path("same.yaml").read_text() == Path("out.yaml").read_text()


@pytest.mark.parametrize(
    "words",
    ["--write train.yaml", "--write link.yaml", "--html ./train.yaml", "--write ds.json", "--write gone/out.yaml"],
)
def test_an_input_is_never_overwritten(vramfit, saved, words):
    Path("ds.json").write_text('{"zero_optimization": {"stage": 2}}')
    Path("link.yaml").symlink_to(saved("trl", "deepspeed: ds.json"))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert vramfit(f"check train.yaml --gpu 4080 {words}").code == 2
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_the_trainers_own_examples_get_a_verdict(vramfit, shared):
    paths = training_files(shared / "data" / "trainer-configs")
    line = "check --gpu L4 --format csv --versions latest,axolotl=0.19"  # two of the files are for FSDP1
    codes = {
        path.name: vramfit(
            line if "axolotl" in str(path) else line.partition(" --versions")[0], path, *launch_words(path)
        ).code
        for path in paths
    }
    assert len(codes) > 20 and set(codes.values()) == {0, 1}, codes
