"""vramfit against what the real Axolotl did in benchmarks/axolotl_reference."""

import pytest

from benchmarks.axolotl_reference.compare import case_job, refuses, step_peak_bytes
from benchmarks.axolotl_reference.files import BODIES, keys_of
from benchmarks.emitted import as_taken, questions_for
from benchmarks.trainer_environment import load_results, predicted_parameters
from tests.trainers import key_checks
from vramfit.trainers.axolotl import checks
from vramfit.trainers.common.key_lists import key_list

RESULTS = load_results("axolotl")
RELEASES = ("0.21.0", "0.19.0")
MODELS = [(release, name) for release in RELEASES for name in RESULTS[f"models {release}"]]
STEPS = {name: found for name, found in RESULTS["models 0.21.0"].items() if "resolved" in found}
LORA = "adapter: lora; lora_r: 16; lora_target_linear: true; gradient_checkpointing: true"
QLORA = f"{LORA.replace(': lora', ': qlora')}; load_in_4bit: true"
EIGHT_B = "--model meta-llama/Llama-3.1-8B"


@pytest.mark.parametrize(("release", "name"), MODELS)
def test_every_parameter_has_its_real_type(release, name):
    def listed(parameters):  # a 4-bit layer converts its bias in its first step, which not every case takes
        pairs = {(kind, each) for kind, names in parameters.items() for each in names.split()}
        return {pair for pair in pairs if name in STEPS or "qlora" not in name or ".bias" not in pair[1]}

    real = RESULTS[f"models {release}"][name]["parameters"]
    assert listed(predicted_parameters(case_job(name, release))) == listed(real)


@pytest.mark.parametrize("name", STEPS)
def test_the_arguments_are_the_real_ones(name):
    run, resolved = case_job(name, "0.21.0").run, STEPS[name]["resolved"]
    assert {option: getattr(run, option) for option in resolved} == resolved


# The chunked loss is counted as the whole one, with a note. KTO is 6% and 25% high, which is unexplained.
TOO_HIGH = ("lora, chunked loss", "kto, full", "kto, lora")


# On a CPU, TRL's DPO and ORPO cannot use its kernel for log-probabilities, and so hold one more copy of the logits.
@pytest.mark.parametrize("name", [name for name in STEPS if not name.startswith(("dpo", "orpo"))])
def test_a_step_has_its_real_peak(request, name):
    ratio = step_peak_bytes(name) / STEPS[name]["step_peak_bytes"]
    assert ratio >= 0.99
    if name in TOO_HIGH:
        request.applymarker(pytest.mark.xfail(strict=True, reason="estimated too high"))
    assert ratio <= 1.01


@pytest.mark.parametrize("release", RELEASES)
def test_a_file_is_refused_where_axolotl_refuses_it(release):
    real = RESULTS[f"refusals {release}"]
    assert [(body, real[body]) for body in BODIES if refuses(keys_of(body), release) != bool(real[body])] == []


@pytest.mark.parametrize("release", RELEASES)
def test_axolotl_took_every_emitted_file(release):
    """If a writer has changed, run `python -m benchmarks.emitted FOLDER`."""
    questions = questions_for(f"axolotl={release}")
    assert len(questions) > 80 and as_taken(questions) == load_results("emitted")[f"axolotl={release}"]


def test_no_key_passes_in_silence(read):
    keys, schema = key_list("axolotl"), {key for release in RELEASES for key in RESULTS[f"schema {release}"]["keys"]}
    assert key_checks.against_schema([keys], schema) == []
    tables = (checks.EXCLUDES, checks.NEEDS, checks.REMOVED)
    assert {key for table in tables for keys in table.values() for key in keys} <= schema
    plain = read("axolotl")
    assert key_checks.passed_in_silence([plain], keys.unmodelled) == []
    assert key_checks.not_harmless(plain, keys.harmless) == []
    bodies = [
        f"{QLORA}; plugins: [a.LigerPlugin, a.CutCrossEntropyPlugin]; val_set_size: 0.1; eval_steps: 1; save_steps: 1",
        f"{QLORA}; fsdp_config: {{cpu_ram_efficient_loading: true}}; sample_packing: true; flash_attention: true",
        "rl: grpo",
        "rl: dpo; val_set_size: 0.1; bf16: false",
        "plugins: [a.TiledMLPPlugin]; tiled_mlp: true; base_model: Qwen/Qwen2.5-VL-7B-Instruct; image_size: 448",
        "base_model: Qwen/Qwen2.5-VL-7B-Instruct; processor_type: AutoProcessor; skip_prepare_dataset: true",
    ]
    # The model is looked up before the reader runs, and the other two are sections, whose own keys are read.
    in_other_tests = {"base_model", "base_model_config", "gradient_checkpointing_kwargs", "trl"}
    # These count only with one value or beside another key, as test_harmless_looking_keys.py shows.
    in_other_tests |= {"mean_resizing_embeddings", "special_tokens", "trust_remote_code", "wandb_watch"}
    in_other_tests |= {"use_ray", "ray_num_workers"}
    files = [plain, *(read("axolotl", body) for body in bodies)]
    assert key_checks.never_read(files, keys.read - in_other_tests) == []


@pytest.mark.parametrize(
    ("body", "words", "code"),
    [
        ("sequence_len: 2048; gradient_accumulation_steps: 4; gradient_checkpointing: true",
         "--gpu 5090 --model meta-llama/Llama-3.2-3B", 1),
        (f"{LORA}; load_in_4bit: true", f"--gpu 4090 {EIGHT_B}", 1),
        (LORA, f"--gpu 4090 {EIGHT_B}", 0),
        ("base_model_config: meta-llama/Llama-3.1-8B", "--gpu 4090", 1),
        ("revision_of_model: v2", "--gpu H100", 1),
        ("revision_of_model: main", "--gpu H100", 0),
        ("sample_packing: true; micro_batch_size: 4; sequence_len: 2048", "--gpu H100", 0),
        ("rl: gdpo", "--gpu H100", 2),
    ],
)  # fmt: skip
def test_verdicts(vramfit, saved, body, words, code):
    assert vramfit(f"check {saved('axolotl', body)} {words}").code == code


@pytest.mark.parametrize(
    ("body", "release", "mode"),
    [
        ("", "0.21", "nonreentrant"),
        ("", "0.20", "reentrant"),
        ("deepspeed: {zero_optimization: {stage: 3}}", "0.21", "reentrant"),
    ],
)
def test_checkpointing_follows_the_release(read, body, release, mode):
    file = read("axolotl", f"gradient_checkpointing: true; {body}", versions=f"axolotl={release}")
    assert file.job.run.checkpointing == mode


@pytest.mark.parametrize(("release", "efficient"), [("0.21", True), ("0.19", False)])
def test_a_sharded_qlora_file_gets_the_verdict_that_emitted_it(vramfit, saved, release, efficient):
    machine = f"--gpu L4 --gpus 8 --versions axolotl={release}"
    emitted = vramfit(f"explain meta-llama/Llama-3.1-70B {machine} --strategy fsdp2 --emit axolotl")
    assert ("cpu_ram_efficient_loading: true" in emitted.out) == efficient
    assert vramfit(f"check {saved(None, emitted.out)} {machine}").code == emitted.code == (0 if efficient else 1)
