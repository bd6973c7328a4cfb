"""A doubt is judged at its worst, by every command alike."""

import json
from dataclasses import replace

import pytest

import vramfit as api
from vramfit.doubt import Doubt, Worst
from vramfit.estimator import assess, prepare
from vramfit.models.lookup import load_model
from vramfit.options.declared import parse_options
from vramfit.search.fixes.finder import advise
from vramfit.trainers.common.key_lists import key_files, known_keys
from vramfit.trainers.common.worst_cases import _BY_VALUE, COMPILED, WORST_CASES, reward_models
from vramfit.units import GIB

MODEL = "Qwen/Qwen3-0.6B"
LORA = f"base_model: {MODEL}; adapter: lora; lora_r: 8; lora_target_linear: true; sequence_len: 512"
COMPILE = f"{LORA}; torch_compile: true"
FULL = {"method": "full", "autocast": "none", "trainer": "manual"}


def job_of(model=MODEL, doubts=(), **options):
    return prepare(load_model(model), parse_options(options), doubts)


@pytest.mark.parametrize(
    ("trainer", "body", "name"),
    [
        ("axolotl", COMPILE, "torch_compile"),
        ("axolotl", f"{LORA}; qat: {{weight_dtype: int4}}", "qat"),
        ("axolotl", f"{LORA}; fp8: true", "fp8"),
        ("axolotl", f"{LORA}; tokens: [a, b]", "tokens"),
        ("axolotl", f"{LORA}; unfrozen_parameters: [lm_head]", "unfrozen_parameters"),
        ("axolotl", f"{LORA}; use_eaft: true", "use_eaft"),
        ("axolotl", f"{LORA}; relora: true; jagged_restart_steps: 9", "relora"),
        ("axolotl", f"{LORA}; eval_table_size: 4", "eval_table_size"),
        ("axolotl", f"{LORA}; reinit_weights: true", "reinit_weights"),
        ("llamafactory", "use_galore: true; finetuning_type: full", "use_galore"),
        ("llamafactory", "use_asft_loss: true", "use_asft_loss"),
        ("llamafactory", "finetuning_type: oft", "finetuning_type"),
        ("trl", "dataset_kwargs: {skip_prepare_dataset: true}", "dataset_kwargs.skip_prepare_dataset"),
    ],
)
def test_a_key_fits_only_with_room_for_its_worst_case(read, trainer, body, name):
    job = read(trainer, body, test_set_gpu_mem_capacity="4000GiB", expandable_segments=True, headroom=0).job
    roomy = assess(job)
    assert (roomy.verdict, roomy.uncertain) == ("fits", ())
    assert f"[--harmless {name}]" in roomy.assumed_worst[0] and roomy.worst_case_bytes > roomy.peak_bytes
    close = replace(job, capacity=replace(job.capacity, free_bytes=roomy.worst_case_bytes - 1))
    assert assess(close).verdict != "fits"


def test_each_worst_case_is_that_of_a_known_key():
    known = {key.rpartition(".")[2] for name in key_files() for key in known_keys(name)}
    assert {key.rpartition(".")[2] for key in (*WORST_CASES, *_BY_VALUE)} - known <= {
        "loftq_config",
        "use_weighting",
        "dynamo_backend",
    }


def test_the_first_line_gives_the_worst_case_or_the_name_that_waives_it(vramfit, saved):
    check = f"check {saved('axolotl', COMPILE)}"
    assert "at worst, since torch.compile is not followed." in vramfit(f"{check} --gpu H200").prose
    worst = vramfit(f"{check} --gpu H200 --format json").json["worst_case_bytes"]
    close = vramfit(f"{check} --vram {worst} --full-rows")
    assert close.code == 1 and close.out.startswith("Not certain.") and "[--harmless torch_compile]" in close.prose
    waived = vramfit(f"{check} --vram {worst} --harmless torch_compile --harmless other --format json").json
    assert (waived["verdict"], waived["assumed_worst"], waived["worst_case_bytes"]) == ("fits", [], None)
    assert [each for each in waived["warnings"] if "matches no doubt" in each] == [
        "--harmless other matches no doubt of this run. Its doubts are torch_compile."
    ]


@pytest.mark.parametrize(("name", "left"), [("torch_compile", False), ("torch_compile_mode", True)])
def test_torch_compile_waives_the_keys_that_tune_it(read, name, left):
    body = "torch_compile: true; torch_compile_mode: default; torch_compile_backend: inductor"
    assert bool(assess(read("trl", body, gpu="H200", harmless=name).job).assumed_worst) == left


def test_every_entry_point_takes_harmless(vramfit):
    options = {"gpu": "L4", "sequence_len": 64, "versions": "transformers=6.0"}
    assert api.estimate(MODEL, **options).uncertain[0].endswith("[--harmless versions]")
    options["harmless"] = "versions"
    assert api.estimate(MODEL, **options).verdict == "fits"
    assert api.plan(MODEL, **options).configs[0].verdict == "fits"
    assert api.compare(MODEL, **options).cards[0].verdict == "fits"
    assert vramfit("batch -", stdin=json.dumps({"model": MODEL, **options}).encode()).prose.count("fits") == 1


def test_a_fix_leaves_room_for_the_worst_case(read):
    file = read("axolotl", f"{COMPILE}; micro_batch_size: 8", gpu="RTX 3080")
    fixes = advise(assess(file.job), file.vary).fixes
    assert fixes and {assess(file.vary(fix.options).job).verdict for fix in fixes} == {"fits"}


@pytest.mark.parametrize("output", ["csv", "json"])
def test_a_worst_case_survives_a_round_trip(vramfit, saved, output):
    answer = vramfit(f"check {saved('axolotl', COMPILE)} --gpu H200 --format {output}").out
    again = vramfit("batch - --format json", stdin=answer.encode()).json
    assert again["verdict"] == "fits" and again["worst_case_bytes"] > again["peak_bytes"]


def test_worst_cases_add_up_and_the_larger_number_holds():
    doubts = [Doubt(str(n), f"{n}.", Worst("it may be", {"batch_size": n})) for n in (4, 2)]
    both = assess(job_of(doubts=[*doubts, Doubt("c", "C.", COMPILED)], gpu="H200", sequence_len=256))
    compiled = assess(job_of(doubts=[Doubt("c", "C.", COMPILED)], gpu="H200", sequence_len=256, batch_size=4))
    assert both.worst_case_bytes == compiled.worst_case_bytes and both.run.batch_size == 1


def test_a_worst_case_that_is_refused_bounds_nothing():
    refused = Doubt("a", "A.", Worst("it may be", {"prompt_len": 8}))
    estimate = assess(job_of(doubts=[refused], gpu="H200", sequence_len=64))
    assert (estimate.verdict, estimate.worst_case_bytes) == ("tight", None)


@pytest.mark.parametrize(
    ("model", "options", "compiled_gib"),
    [
        # paiml/qwen-train-canary at af23a25, DJLougen/axolotl-dgx-spark at 97523ce, and torchtune's README at bd2a0fc.
        ("Qwen/Qwen2.5-Coder-1.5B-Instruct", FULL | {"sequence_len": 512, "batch_size": 16}, 33.4),
        (MODEL, {"trainer": "axolotl", "sequence_len": 1024, "batch_size": 8}, 17.4),
        ("meta-llama/Llama-3.2-3B", FULL | {"sequence_len": 4096, "batch_size": 2}, 51.0),
    ],
)
def test_the_worst_case_of_compiling_covers_measured_runs(model, options, compiled_gib):
    estimate = assess(job_of(model, [Doubt("c", "C.", COMPILED)], checkpointing=False, **options))
    assert estimate.worst_case_bytes > estimate.peak_bytes > compiled_gib * GIB


def test_the_longest_sample_that_fits_does(vramfit):
    estimate = api.estimate(MODEL, gpu="T4", sequence_len=32768)
    length = estimate.longest_fitting_len
    assert [api.estimate(MODEL, gpu="T4", sequence_len=n).verdict == "fits" for n in (length, length * 6 // 5)] == [
        1,
        0,
    ]
    outcome = vramfit(f"explain {MODEL} --gpu T4 -s 32k")
    assert outcome.code == 1 and outcome.out.startswith(f"Fits only if no sample is over {length:,} tokens.")


@pytest.mark.parametrize("options", [{"packing": True, "trainer": "trl"}, {"full_rows": True}, {"padded": False}])
def test_no_length_is_given_where_rows_are_full(options):
    estimate = api.estimate(MODEL, gpu="T4", sequence_len=32768, batch_size=16, **options)
    assert (estimate.verdict, estimate.longest_fitting_len) == ("oom", None)


@pytest.mark.parametrize("pads", [False, True])
def test_no_length_is_given_for_a_file_that_pads(vramfit, saved, pads):
    file = saved("axolotl", f"{LORA}; pad_to_sequence_len: {pads}")
    assert (vramfit(f"check {file} --gpu T4 -s 32k --format json").json["longest_fitting_len"] is None) == pads


def test_weights_go_to_a_server_through_two_buffers():
    def buffers(trl):
        job = job_of(task="grpo", generation="server", method="lora", sequence_len=128, versions=f"trl={trl}")
        at = assess(job).workings
        return [kind.bytes_at(at.point) for kind in at.timeline.kinds if "vLLM's server" in kind.label]

    assert (buffers("1.10"), buffers("1.11")) == ([], [GIB])


def test_older_code_is_counted_with_eager_attention():
    old = api.estimate("gpt2-small", gpu="L4", versions="transformers=4.46")
    eager = api.estimate("gpt2-small", gpu="L4", versions="transformers=4.46", attention="eager")
    assert old.verdict == "fits" and old.worst_case_bytes > eager.peak_bytes


def test_several_reward_models_count_as_the_largest_and_the_weights_of_the_rest():
    def job(**more):
        return job_of(task="grpo", method="lora", sequence_len=128, gpu="H200", **more)

    doubt = Doubt("r", "R.", reward_models([MODEL, "Qwen/Qwen3-4B"]))
    both, largest = assess(job(reward_model=MODEL, doubts=[doubt])), assess(job(reward_model="Qwen/Qwen3-4B"))
    assert both.worst_case_bytes > largest.peak_bytes + GIB
