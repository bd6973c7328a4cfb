"""Laws that every estimate obeys. `python -m benchmarks.laws` tries many more runs."""

import sys

import pytest

from benchmarks import examples
from benchmarks.laws.check import broken_laws, frees_only_what_is_live
from benchmarks.laws.runs import draw, model_of, values_of
from benchmarks.scenarios import FAMILIES
from vramfit import estimate
from vramfit.cli.main import run
from vramfit.errors import VramfitError
from vramfit.estimator import prepare
from vramfit.models.lookup import load_model
from vramfit.options.declared import parse_options
from vramfit.peak_model import engine
from vramfit.peak_model.core import ops
from vramfit.peak_model.layers import blocks, network
from vramfit.peak_model.loop import optimizers
from vramfit.units import GIB


def job_of(family, words, shape=0):
    options = dict(word.split("=", 1) for word in f"gpu=H100 padded=true sequence_len=300 {words}".split())
    return prepare(model_of(family, shape), parse_options(options))


@pytest.mark.parametrize("seed", range(len(FAMILIES)))
def test_a_run_of_each_family_obeys_the_laws(seed):
    assert broken_laws(draw(seed).job) == []


@pytest.mark.parametrize(
    ("gpu", "family", "words"),
    [
        ("MI300X", "llama", "method=full gpus=2 strategy=fsdp2"),
        ("MI355X", "glm4_moe_lite", "method=lora versions=torch=2.9"),
        ("MI250X", "qwen3_moe", "method=full gpus=8 strategy=zero3"),
        ("MI50", "llama", "trainer=unsloth"),
        ("7900XTX", "gemma2", "method=lora dtype=fp32 padded=false"),
        ("9070XT", "qwen3_vl", "images=1 image_size=224 attention=flash_attention_2"),
    ],
)
def test_amds_cards_obey_the_laws(gpu, family, words):
    assert broken_laws(job_of(family, f"gpu={gpu} {words}")) == []


@pytest.mark.slow
def test_many_more_runs_obey_the_laws():
    assert {seed: broken for seed in range(len(FAMILIES), 400) if (broken := broken_laws(draw(seed).job))} == {}


@pytest.mark.xfail(strict=True, reason="folded layers are 11 MiB lower than unfolded ones, unexplained")
def test_llama_4_as_a_reward_model_under_fsdp2_obeys_the_laws():
    assert broken_laws(draw(402213).job) == []


@pytest.mark.slow
def test_the_runs_reach_every_declared_value():
    draws = [draw(seed) for seed in range(1000)]
    for name in ("trainer", "task", "method", "strategy", "optimizer", "loss", "tiled_mlp", "lora_kernels"):
        assert {getattr(each.job.run, name) for each in draws} >= set(values_of(name)), name
    # As given, since a format that is dequantized as it loads leaves no trace in the run.
    assert {each.options.get("quant") for each in draws} >= set(values_of("quant"))


@pytest.mark.parametrize(
    ("family", "words"),
    [
        ("llama", "method=full trainer=axolotl tiled_mlp=true checkpointing=false"),
        ("gemma2", "method=lora trainer=unsloth tiled_mlp=true checkpointing=false sequence_len=2500"),
        ("lfm2_moe", "method=lora optimizer=adafactor gpus=2 strategy=fsdp2"),
        ("glm4_moe_lite", "method=lora optimizer=adafactor gpus=2 strategy=fsdp2"),
        ("glm4_moe_lite", "method=lora upcast_norms=true"),
        ("gpt2", "method=full gpus=2 strategy=zero3 versions=transformers=4.47"),  # a mask in every layer
        ("qwen3_next", "method=full gpus=2 strategy=fsdp"),  # neighbours of two kinds
        ("lfm2", "method=lora lora_targets=q_proj checkpointing=false"),  # no graph below the first attention
        ("qwen3_next", "gpus=2 strategy=zero3"),  # a weight that is smaller than its code
        ("qwen3_5_moe", "method=lora gpus=2 strategy=fsdp efficient_loading=false"),
        ("qwen3_vl", "trainer=llamafactory images=1 image_size=224 train_vision=true checkpointing=reentrant"),
        ("qwen3_vl", "trainer=unsloth images=1 image_size=224 train_vision=true"),
        ("mistral3", "method=full images=2 image_size=224"),  # every output of its tower is upcast
        ("gptj", "method=full trainer=manual loss=cce"),  # its head has a bias
        ("gptj", "method=full trainer=manual loss=unsloth"),
        ("albert", "trainer=trl head=classification versions=trl=1.3"),
        ("llama", "task=reward eval_batch_size=1 eval_samples=20"),
        ("llama", "method=full gpus=4 context_parallel=2 eval_batch_size=1 eval_samples=20"),
        ("qwen3_moe", "method=lora trainer=trl gpus=2 context_parallel=2 checkpointing=offloaded"),
        ("llama", "gpus=2 context_parallel=2 strategy=zero3 trainer=trl packing=true attention=flash"),
        ("llama", "method=full gpus=2 context_parallel=2 strategy=zero2 batch_size=2 eval_batch_size=2"),
        ("llama", "trainer=swift method=lora task=kto batch_size=2 gpus=2 strategy=zero3"),
        ("llama", "trainer=swift method=full task=grpo generation=server batch_size=2 gpus=2 strategy=zero3"),
        ("llama", "trainer=swift method=lora task=grpo"),
        ("llama", "trainer=swift method=qlora packing=true loss=liger gpus=2 strategy=ddp"),
    ],
)
def test_hard_cases_obey_the_laws(family, words):
    assert broken_laws(job_of(family, words)) == []


@pytest.mark.parametrize(
    ("law", "module", "name", "fault"),
    [
        ("floor", optimizers, "state_of", lambda tape, weights, each: []),
        ("no gradient", blocks, "feed_forward", lambda spec, layer, x, ports: ops.clone(x)),
        ("folded layers", network, "_representatives", lambda *_: [(0,), (1,), (2,)]),
    ],
)
def test_a_faulty_engine_breaks_a_law(monkeypatch, law, module, name, fault):
    monkeypatch.setattr(module, name, fault)
    assert any(each.startswith(law) for each in broken_laws(job_of("llama", "method=full")))


def test_the_tiled_mlp_keeps_every_gradient_without_checkpointing():
    options = {"method": "full", "trainer": "axolotl", "checkpointing": False, "sequence_len": 256, "gpu": "H100 NVL"}
    tiled, plain = (estimate("mistralai/Mistral-Nemo-Instruct-2407", tiled_mlp=on, **options) for on in (True, False))
    assert tiled.peaks["optimizer_step"] == plain.peaks["optimizer_step"] > 8 * tiled.parameters > 90 * GIB
    assert tiled.verdict == "oom"


@pytest.mark.slow
@pytest.mark.parametrize("model", ["LiquidAI/LFM2-8B-A1B", "zai-org/GLM-4.7-Flash"])
def test_experts_get_a_verdict_under_fsdp2_with_adafactor(model):
    words = f"explain {model} --gpu H100 --method lora --optimizer adafactor --gpus 2 --strategy fsdp2"
    assert run(words.split()) in (0, 1)


@pytest.mark.parametrize("shape", range(3))
def test_layers_are_folded_apart_where_the_first_attention_upcasts_the_hidden_states(shape):
    words = "trainer=axolotl task=kto autocast=fp16 kbit_prep=all versions=axolotl=0.13.2"
    assert broken_laws(job_of("qwen3_5_moe", words, shape)) == []


def test_alternating_layers_are_sharded_on_the_card_without_a_crash():
    """Axolotl's QLoRA of Llama 4 Scout under FSDP2, whose weights are freed in another order than they were loaded."""
    model = load_model("axolotl-quants/Llama-4-Scout-17B-16E-Linearized-bnb-nf4-bf16", ["num_layers=12"])
    options = {"trainer": "axolotl", "gpus": 2, "strategy": "fsdp2", "efficient_loading": False, "padded": True}
    job = prepare(model, parse_options({"gpu": "H100", **options}))
    assert list(frees_only_what_is_live(engine.simulate(job)[1])) == []


@pytest.mark.parametrize("words", ["images=1 train_vision=false gpus=2 strategy=zero1", "images=0"])
def test_adapters_on_an_idle_tower_alone_are_refused(words):
    with pytest.raises(VramfitError, match="nothing would train"):
        job_of("qwen3_vl", f"lora_targets=qkv {words}")


def test_a_quantized_expert_cannot_be_saved():
    with pytest.raises(VramfitError, match="quantized"):
        job_of("qwen3_moe", "modules_to_save=up_proj versions=transformers=4.57")


def test_the_benchmark_of_examples_fails_on_a_crash(tmp_path, monkeypatch, capsys):
    text = "model_name_or_path: Qwen/Qwen3-0.6B\noutput_dir: out\nmax_length: 77\n"
    (tmp_path / "trl.yaml").write_text(text)
    monkeypatch.setattr(sys, "argv", ["examples", str(tmp_path)])
    monkeypatch.setitem(sys.modules, "torch", sys.modules["torch"])  # main hides it
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(engine, "timelines_of", lambda job: [].pop())
    with pytest.raises(SystemExit) as exit:
        examples.main()
    assert exit.value.code
    assert "0 of 1 get a verdict: {'crashed': 1}" in capsys.readouterr().out
