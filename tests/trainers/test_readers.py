"""Each trainer's defaults and rules."""

import json
from pathlib import Path

import pytest

from tests.trainers.conftest import MODEL
from vramfit import trainers
from vramfit.errors import VramfitError
from vramfit.estimator import assess
from vramfit.options.declared import RUN_OPTIONS
from vramfit.trainers.common.adapters import DEFAULT_TARGETS
from vramfit.trainers.common.key_lists import known_keys

ALL = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
LORA = "adapter: lora; lora_r: 8"
LIGER = "plugins: [axolotl.integrations.liger.LigerPlugin]"
ZERO3 = "deepspeed: {zero_optimization: {stage: 3}}"
FSDP = "distributed_type: FSDP; num_processes: 4; mixed_precision: bf16; fsdp_config: "


def options(**values):
    return values


# fmt: off
CASES = [
    ("trl", "", options(method="full", dtype="fp32", autocast="bf16", batch_size=8, sequence_len=1024, loss="fused",
                        checkpointing="nonreentrant", task="sft", eval_batch_size=None)),
    ("trl", "use_peft: yes; lora_r: '32'", options(method="lora", lora_r=32, lora_dropout=0.05,
                                                   lora_targets=("q_proj", "v_proj"))),
    ("trl", "use_peft: true; load_in_4bit: true; dtype: auto; lora_target_modules: all-linear",
     options(method="qlora", double_quant=False, dtype="bf16", kbit_prep="none", lora_targets=ALL)),
    ("trl", "use_peft: true; lora_target_modules: '.*mlp.(up|down)_proj'", options(lora_attn=False, lora_mlp=True)),
    ("trl", "torch_dtype: bfloat16; max_seq_length: 4096", options(dtype="fp32", sequence_len=1024)),
    ("trl", "beta: 0.1; eval_strategy: steps", options(task="dpo", dpo_reference="model", eval_batch_size=8)),
    ("trl", "use_liger_kernel: true; fp16: true", options(liger=True, autocast="fp16")),
    ("trl", "env: {PYTORCH_ALLOC_CONF: 'expandable_segments:True'}", options(expandable_segments=True)),
    ("trl", "accelerate_config: zero2", options(strategy="zero2", gpus=8)),
    ("trl", "fsdp: true; nproc_per_node: 2", options(strategy="fsdp2", gpus=2, sync_each_batch=False)),
    ("axolotl", "", options(method="full", dtype="bf16", batch_size=1, sequence_len=512, checkpointing=False,
                            expandable_segments=True)),
    ("axolotl", "gradient_checkpointing: on", options(checkpointing="nonreentrant")),
    ("axolotl", "gradient_checkpointing: true; rl: dpo", options(checkpointing="nonreentrant", task="dpo")),
    ("axolotl", f"{LORA}; load_in_4bit: true", options(method="lora", lora_dropout=0)),
    ("axolotl", f"{LORA}; load_in_8bit: true; lora_target_linear: true", options(quant="int8", lora_targets=ALL)),
    ("axolotl", "micro_batch_size: 3; val_set_size: 1e-1; evals_per_epoch: 1", options(eval_batch_size=3)),
    ("axolotl", "micro_batch_size: 2; batch_size: 16", options(grad_accum=8)),
    ("axolotl", "flash_attention: true; sample_packing: true", options(attention="flash_attention_2", padded=False)),
    ("axolotl", f"{LIGER}; liger_fused_linear_cross_entropy: true", options(loss="liger", liger=False)),
    ("axolotl", "liger_fused_linear_cross_entropy: true", options(loss="full")),
    ("axolotl", "fsdp_version: 2; fsdp_config: {fsdp_offload_params: true, reshard_after_forward: false}",
     options(strategy="fsdp2", cpu_offload="all", fsdp_reshard=False, fsdp_wrap="layers")),
    ("axolotl", "pad_to_multiple_of: 4096", options(pad_to_multiple_of=4096)),
    ("trl", "fsdp: true; fsdp_config: {auto_wrap_policy: NO_WRAP}", options(fsdp_wrap="model")),
    ("llamafactory", "finetuning_type: full; bf16: true; fsdp: full_shard; fsdp_config: {cpu_offload: true}",
     options(strategy="fsdp", fsdp_wrap="model", cpu_offload="none")),
    ("llamafactory", "finetuning_type: full; bf16: true; fsdp: hybrid_shard auto_wrap offload",
     options(fsdp_wrap="layers", cpu_offload="all", fsdp_hybrid=True)),
    ("trl", "deepspeed: {communication_data_type: fp32, data_types: {grad_accum_dtype: fp32}, zero_optimization: "
            "{stage: 3, stage3_param_persistence_threshold: auto, max_live_parameters: 1e8}}",
     options(reduce_dtype="fp32", zero_accum_dtype="fp32", zero_persistence_threshold=20480, zero_max_live=10**8)),
    ("trl", "deepspeed: {zero_optimization: {stage: 0}}", options(strategy="zero0")),
    ("llamafactory", "", options(method="lora", lora_r=8, lora_targets=ALL, sequence_len=2048, batch_size=8,
                                 checkpointing="reentrant", autocast="none")),
    ("llamafactory", "finetuning_type: full; bf16: true", options(dtype="fp32", autocast="bf16")),
    ("llamafactory", "finetuning_type: full; pure_bf16: true", options(dtype="bf16")),
    ("llamafactory", f"finetuning_type: full; bf16: true; {ZERO3}", options(dtype="bf16", expandable_segments=True)),
    ("llamafactory", "quantization_bit: 4; lora_dropout: 1e-1", options(double_quant=True, lora_dropout=0.1)),
    ("llamafactory", "quantization_type: fp4", options(method="lora", quant=None)),
    ("llamafactory", "add_tokens: a,b; bf16: true", options(modules_to_save=("embed_tokens", "lm_head"))),
    ("llamafactory", "stage: dpo; pref_loss: orpo; flash_attn: disabled", options(task="orpo", attention="eager")),
    ("llamafactory", "stage: dpo; pref_loss: simpo", options(task="dpo", dpo_reference="precomputed")),
    ("llamafactory", "deepspeed: {zero_optimization: {stage: 2, reduce_bucket_size: auto, "
                     "offload_optimizer: {device: cpu}, offload_param: {device: cpu}}}",
     options(strategy="zero2", zero_bucket_size=2048**2, cpu_offload="optimizer")),
]
# fmt: on


@pytest.mark.parametrize(("trainer", "body", "expected"), CASES)
def test_what_a_file_means(read, trainer, body, expected):
    run = read(trainer, body).job.run
    assert {name: getattr(run, name) for name in ("trainer", *expected)} == {"trainer": trainer, **expected}


@pytest.mark.parametrize(
    ("launcher", "expected"),
    [
        ("distributed_type: NO; num_processes: 1", options(strategy="single", autocast="none")),
        ("distributed_type: MULTI_GPU; num_processes: 2; mixed_precision: fp16", options(gpus=2, autocast="fp16")),
        (FSDP + "{fsdp_offload_params: true}", options(strategy="fsdp", gpus=4, cpu_offload="all")),
        (FSDP + "{fsdp_version: 2}", options(strategy="fsdp2", autocast="bf16", expandable_segments=False)),
        (FSDP + "{fsdp_sharding_strategy: NO_SHARD}", options(strategy="ddp")),
        ("distributed_type: DEEPSPEED; num_processes: 8", options(strategy="zero2")),
        ("distributed_type: DEEPSPEED; deepspeed_config: {deepspeed_config_file: ds.json}", options(strategy="zero1")),
    ],
)
def test_what_a_launcher_adds(read, launcher, expected):
    Path("ds.json").write_text('{"zero_optimization": {"stage": 1}}')
    run = read("llamafactory", accelerate=launcher).job.run
    assert {name: getattr(run, name) for name in expected} == expected


def test_trl_defaults_and_keys_are_those_of_its_parser(read):
    sft = pytest.importorskip("trl.scripts.sft")
    run, parser = read("trl", "use_peft: true; eval_strategy: epoch; load_in_4bit: true").job.run, sft.make_parser()
    _, training, model, _ = parser.parse_args_and_config(["--config", "train.yaml", "--use_cpu"])
    assert (run.batch_size, run.eval_batch_size, run.sequence_len, bool(run.checkpointing), run.autocast == "bf16") == (
        training.per_device_train_batch_size,
        training.per_device_eval_batch_size,
        training.max_length,
        training.activation_checkpointing,
        training.bf16,
    )
    assert (run.lora_r, run.lora_dropout, run.double_quant, run.dtype, run.optimizer) == (
        model.lora_r,
        model.lora_dropout,
        model.use_bnb_nested_quant,
        model.dtype.replace("float", "fp"),
        training.optim.value,
    )
    ours = known_keys("training_arguments") | known_keys("trl") | known_keys("trl_sft")
    assert {action.dest for action in parser._actions} - ours == {"help"}


def test_default_targets_are_pefts():
    constants = pytest.importorskip("peft.utils.constants")
    theirs = constants.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    assert {family: list(names) for family, names in DEFAULT_TARGETS.items()}.items() <= theirs.items()


@pytest.mark.parametrize(("layers", "partly"), [("[0-9]+", False), ("[0-3]", True)])
def test_a_pattern_meets_the_familys_own_paths(read, layers, partly):
    file = read(None, f"base_model: gpt2-small; {LORA}; lora_target_modules: 'transformer.h.{layers}.mlp.c_proj'")
    assert file.job.run.lora_targets == ("mlp.c_proj",)
    assert any("only some layers" in each for each in file.warnings) == partly


def test_an_older_trl_reads_the_older_keys(read):
    file = read("trl", "torch_dtype: bfloat16; max_seq_length: 4096", versions="trl=0.15")
    assert (file.job.run.dtype, file.job.run.sequence_len, file.job.run.checkpointing) == ("bf16", 4096, False)


@pytest.mark.parametrize(
    ("trainer", "body", "words", "caps"),
    [
        ("trl", "beta: 0.1", "beta marks it as DPO", False),
        ("trl", "torch_dtype: bfloat16", "ignores torch_dtype", False),
        ("trl", "max_lenght: 9", "Did you mean max_length?", False),
        ("trl", "lora_r: 8", "lora_r does nothing without use_peft", False),
        ("trl", "max_length: 8; max_length: 9", "max_length is set more than once, and line 4 wins", False),
        ("trl", "full_determinism: true", "full_determinism selects", True),
        ("trl", "optim: galore_adamw", "optim is galore_adamw", True),
        ("trl", f"use_peft: true; load_in_4bit: true; {ZERO3}", "bnb_4bit_quant_storage is not", True),
        ("trl", "deepspeed: {zero_optimization: {stage: 1, stag: 2}}", "not among the keys of ZeRO", False),
        ("trl", "fsdp: true; fsdp_config: {auto_wrap_policy: SIZE_BASED_WRAP}", "units of a size", True),
        ("axolotl", f"{LORA}; load_in_4bit: true", "load_in_4bit quantizes nothing without adapter: qlora", False),
        ("axolotl", "plugins: [my.Plugin]", "plugins holds Plugin", True),
        ("axolotl", ZERO3, "Add --gpus N", False),
        ("llamafactory", "double_quantization: true", "does nothing without quantization_bit", False),
        ("llamafactory", "shift_attn: true", "shift_attn shifts", True),
        ("trl", "model_init_kwargs: {output_attentions: true, revision: main}", "model_init_kwargs.", True),
        ("trl", "use_liger_kernel: true; liger_kernel_config: {swiglu: false}", "liger_kernel_config", True),
        ("trl", "per_gpu_train_batch_size: 64", "overrides the batch size", True),
        ("axolotl", "lisa_n_layers: 1", "trains only some layers", False),
        ("axolotl", f"{LORA}; peft_init_lora_weights: eva", "decomposes every weight", True),
    ],
)
def test_warnings_and_the_cap(vramfit, saved, trainer, body, words, caps):
    outcome = vramfit(
        f"check {saved(trainer, body)} --gpu B200 -s 16 --set max_length=16 --set num_layers=2 --format json"
    )
    [warning] = [each for each in outcome.json["uncertain" if caps else "warnings"] if words in each]
    assert ("could be too low" in warning) == caps
    assert (outcome.json["verdict"], outcome.code) == (("tight", 1) if caps else ("fits", 0))


@pytest.mark.parametrize(
    ("launcher", "switch"),
    [
        (
            FSDP + "{fsdp_version: 2, fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP, %s}",
            "fsdp_cpu_ram_efficient_loading",
        ),
        ("distributed_type: DEEPSPEED; deepspeed_config: {zero_stage: 3, %s}", "zero3_init_flag"),
    ],
)
def test_a_launcher_that_loads_the_model_whole_is_counted(read, launcher, switch):
    files = (read("llamafactory", "bf16: true", launcher % f"{switch}: {on}", gpus=8) for on in ("true", "false"))
    sharded, whole = (assess(file.job).peaks["quantization"] for file in files)
    assert sharded < 2 * 1_235_814_400 <= whole


def test_axolotls_shard_size_counts_the_gpus(read):
    body = "fsdp_version: 2; fsdp_config: {offload_params: false}; dp_shard_size: 8"
    assert (read("axolotl", body).job.run.gpus, read("axolotl", body).reading.lacks_gpu_count) == (8, False)
    assert read("axolotl", body, gpus=4).edits["dp_shard_size"] == 4


@pytest.mark.parametrize(
    ("model", "task", "head"), [("bert-base", "SEQ_CLS", "classification"), ("t5-small", "SEQ_2_SEQ_LM", "lm")]
)
def test_an_adapter_of_another_architecture(vramfit, saved, model, task, head):
    name = saved(None, f"base_model_name_or_path: {model}; task_type: {task}")
    checked = vramfit(f"check {name} --gpu T4 -s 128 --format json").json
    flags = f"--method lora -r 8 --head {head} --lora-targets {','.join(checked['run']['lora_targets'])}"
    assert checked["peaks"] == vramfit(f"explain {model} --gpu T4 -s 128 {flags} --format json").json["peaks"]


def test_flags_override_the_file_and_bring_its_trainers_defaults(read):
    file = read("trl", "max_length: null; per_device_train_batch_size: 2", lora_r=4, sequence_len=300)
    assert (file.job.run.method, file.job.run.lora_targets) == ("lora", ("q_proj", "v_proj"))
    sources = {each.option: (each.source, each.place) for each in file.settings}
    assert sources["sequence_len"] == sources["lora_r"] == ("flag", None)
    assert (sources["batch_size"], sources["dtype"]) == (("file", "line 4"), ("default", None))
    assert read("axolotl", ZERO3, strategy="fsdp2", gpus=2).job.run.zero_bucket_size is None
    assert read("axolotl", f"{LORA}; lora_target_linear: true", lora_mlp=False).job.run.lora_targets == ALL[:4]


def test_an_adapters_file(vramfit):
    adapter = {"peft_type": "LORA", "base_model_name_or_path": MODEL, "r": 64, "target_modules": ["k_proj"]}
    Path("adapter").mkdir()
    Path("adapter/adapter_config.json").write_text(json.dumps(adapter))
    answer = vramfit("check adapter --gpu T4 -b 8 --format json").json
    assert (answer["run"]["method"], answer["trainable_parameters"]) == ("lora", 16 * 64 * (2048 + 512))
    assert answer["fixes"][0]["launch"] == ["per_device_train_batch_size=4", "gradient_accumulation_steps=2"]


@pytest.mark.parametrize(
    ("trainer", "body", "words"),
    [
        (None, "name: x; version: 1", "not recognised as a file of Axolotl, LLaMA-Factory, peft, ms-swift or TRL"),
        (None, "distributed_type: FSDP", "add --accelerate train.yaml"),
        (None, "zero_optimization: {stage: 2}", "add --deepspeed train.yaml"),
        (None, "adapter: lora; sequence_len: 8", "has no base_model. Set it, or name the model with --model"),
        (None, "base_model: nobody/nothing", "line 1: base_model: 'nobody/nothing' is not in the catalog"),
        (None, "base_model: nobody/nothing; rl: gdpo", "line 2: rl marks the run as GDPO"),
        ("trl", "num_ppo_epochs: 8", "line 3: num_ppo_epochs marks the run as RLOO, PPO"),
        ("trl", "deepspeed: {train_micro_batch_size_per_gpu: 2, zero_optimization: {}}", "unless it is 8 or auto"),
        ("trl", "max_length: null", "line 3: max_length: null turns truncation off"),
        ("trl", "max_length: 1e3", "line 3: max_length is '1e3': use a whole number"),
        ("trl", "per_device_train_batch_size: auto", "line 3: per_device_train_batch_size is 'auto'"),
        ("trl", "per_device_train_batch_size: 0", "line 3: per_device_train_batch_size is 0"),
        ("trl", "eval_strategy: no", "line 3: eval_strategy is False: expected a name"),
        ("trl", "accelerate_config: gone.yaml", "Give its path with --accelerate FILE"),
        ("trl", "accelerate_config: train.yaml", "has no distributed_type"),
        ("trl", "fp16: true; dtype: float16", "--dtype is dtype (train.yaml, line 4)"),
        ("axolotl", "adapter: qlora; lora_r: 8", "line 2: adapter is 'qlora': Axolotl then needs load_in_4bit"),
        ("axolotl", "deepspeed: gone.json", "line 2: deepspeed is 'gone.json': there is no such file"),
        ("llamafactory", f"pure_bf16: true; {ZERO3}", "LLaMA-Factory refuses pure_bf16 with ZeRO-3"),
        ("llamafactory", "stage: ppo", "line 4: stage marks the run as PPO"),
        ("llamafactory", "export_dir: merged", "line 4: export_dir marks the run as an export"),
        ("llamafactory", "flash_attn: true", "line 4: flash_attn is True: use one of auto"),
        ("axolotl", "model_type: AutoModelForSequenceClassification", "marks the run as classification"),
        ("trl", "deepspeed: train.yaml", "train.yaml has no zero_optimization"),
        (None, "model_name_or_path: t5-small; max_length: 512", "T5 Small is not one"),
        (None, "base_model_name_or_path: gpt2-small; task_type: SEQ_CLS", "does not model that head on GPT-2 Small"),
        ("llamafactory", "cutoff_len: '512'", "line 4: cutoff_len is '512': this is text"),
        ("llamafactory", "lora_rank: 8; lora_rank: 9", "set again on line 5"),
    ],
)
def test_bad_files(vramfit, saved, trainer, body, words):
    outcome = vramfit(f"check {saved(trainer, body)} --gpu H100")
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert words in outcome.err


def test_no_value_of_any_known_key_ends_in_a_traceback(read):
    """Every key that a reader's source names, with a value of each wrong type."""
    source = "".join(path.read_text() for path in Path(trainers.__file__).parent.rglob("*.py"))
    bodies = {"trl": "use_peft: true; load_in_4bit: true", "axolotl": LORA, "llamafactory": "quantization_bit: 4"}
    refused = 0
    for trainer, body in bodies.items():
        file = read(trainer, body)
        keys = known_keys(trainer) | known_keys("training_arguments") | known_keys("trl_sft")
        for key in sorted(key for key in keys if f'"{key}' in source):
            for value in (-1, 0, True, "x", [1], {"a": [1]}):
                try:
                    type(file)(file.document, file.trainer, file.model, file.flags, file.launchers, {key: value})
                except VramfitError:
                    refused += 1
    assert refused > 300


@pytest.mark.parametrize("name", trainers.CONFIG_FORMATS)
def test_every_row_of_a_table_names_an_option_and_a_key_of_its_trainer(name):
    config_format = trainers.config_format_named(name)
    known = set().union(*map(known_keys, (*config_format.key_lists, "training_arguments")))
    rows = {label: key for label, key in config_format.keys.items() if key.name}
    assert {key.name.partition(".")[0] for key in rows.values()} <= known
    assert {key.of or label for label, key in rows.items()} <= set(RUN_OPTIONS)


def test_from_and_model_override_the_file(vramfit, saved):
    path = saved(None, "per_device_train_batch_size: 1")
    answer = vramfit(f"check {path} --from llamafactory --model google/gemma_2b --gpu T4 --format json").json
    assert (answer["model"], answer["run"]["sequence_len"]) == ("google/gemma_2b", 2048)


def test_a_launcher_config_is_found_from_another_folder(vramfit, saved):
    for folder in ("repo/recipes", "repo/configs"):
        Path(folder).mkdir(parents=True)
    Path("repo/configs/ds.json").write_text('{\n"zero_optimization": {"stage": 3}}')
    path = saved("axolotl", "deepspeed: configs/ds.json", "repo/recipes/a.yaml")
    assert (
        "strategy zero3 zero_optimization.stage ds.json, line 2" in vramfit(f"check {path} --gpu L4 --gpus 2 -v").prose
    )


def test_without_a_gpu_it_names_the_two_options(vramfit, saved):
    outcome = vramfit(f"check {saved('trl')}")
    assert outcome.code == 2 and "--gpu" in outcome.err and "--vram" in outcome.err
