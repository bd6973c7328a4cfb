"""What traces hold, against sizes worked out from the configs."""

import os
import weakref
from itertools import groupby

import pytest
import torch

from tests.trace.small import (
    BERT,
    GPT_NEO,
    GPT_OSS,
    HYBRID,
    LATENT,
    LAYERS,
    LLAMA,
    MIXTRAL,
    T5,
    WIDTH,
    WORDS,
    XLNET,
    Traced,
    decoder,
    job_of,
)
from vramfit.errors import VramfitError
from vramfit.memory.moments import live_at_peak
from vramfit.memory.timeline import WINDOWS, live_counts
from vramfit.trace.engine import trace
from vramfit.trace.fake.device import Device
from vramfit.trace.fake.storage import ticket_of
from vramfit.trace.notes import PLAIN_SCAN, UNIFORM_ROUTING, UNQUANTIZED_EXPERTS

_GPT2_SHAPE = {"n_layer": 3, "n_embd": WIDTH, "n_head": 4}
_PLAIN = {"method": "full", "checkpointing": False}
_BART = {"model_type": "bart", "is_encoder_decoder": True, "encoder_layers": 2, "decoder_layers": 2}
RUNS = {
    **{name: ({"model_type": name, **_GPT2_SHAPE}, {}) for name in ("gpt2", "gptj", "gpt_bigcode")},
    **{name: (decoder(name), {}) for name in ("gpt_neox", "olmo2", "smollm3", "qwen3_moe", "nemotron_h")},
    **{name: (decoder(name), {"head": "mlm"}) for name in ("roberta", "electra", "ernie", "deberta", "deberta-v2")},
    "distilbert classifier": ({"model_type": "distilbert", "n_layers": 3}, {"head": "classification"}),
    "albert": (decoder("albert"), {"head": "mlm", **_PLAIN}),
    "xlnet": (XLNET, _PLAIN),
    "xlnet, masked": (XLNET, {"head": "mlm", **_PLAIN}),
    "t5 with a cache": (T5, {"use_cache": True, **_PLAIN}),
    "t5": (T5, {"checkpointing": "reentrant"}),
    "bart": (_BART, {}),
    "gpt_oss": (GPT_OSS, {}),
    "mixtral without grouped products": (MIXTRAL, {"gpu": "T4"}),
    "latent attention": (LATENT, {}),
    "gpt_neo with flash attention": (GPT_NEO, {"attention": "flash_attention_2"}),
    "soft caps with flash attention": (decoder("gemma2"), {"attention": "flash_attention_2"}),
    "int8 with DoRA": (LLAMA, {"quant": "int8", "dora": True}),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_step_passes_through_every_window_and_frees_what_it_allocates(name):
    config, options = RUNS[name]
    traced = Traced(config, **options)
    assert tuple(traced.peaks) == WINDOWS[: WINDOWS.index("evaluation")]
    assert not any(live_counts(traced.timeline.step).values())


@pytest.mark.parametrize("quant", ["nf4", "int8"])
@pytest.mark.parametrize(("dtype", "item_bytes"), [("fp32", 4), ("bf16", 2)])
def test_adapters_are_counted_once(quant, dtype, item_bytes):
    traced = Traced(LLAMA, quant=quant, adapter_dtype=dtype, lora_targets="q_proj", lora_r=8)
    assert traced.trainable == LAYERS * 2 * 8 * WIDTH
    assert traced.loaded_bytes("adapters") == traced.trainable * item_bytes


def test_adapters_reach_the_card_in_fp32_before_they_are_narrowed():
    timeline = Traced(LLAMA, quant="int8", adapter_dtype="bf16", lora_targets="q_proj", lora_r=8).timeline
    assert {kind.dtype for kind in timeline.kinds if kind.shape == (8, WIDTH) and "loading" in kind.label} == {"fp32"}


def test_trl_leaves_doras_magnitudes_in_fp32():
    traced = Traced(LLAMA, trainer="trl", dora=True, lora_targets="q_proj")
    assert traced.loaded_bytes("adapters", "magnitude") == LAYERS * WIDTH * 4


def test_a_quantized_checkpoint_loads_no_whole_weight():
    saved = LLAMA | {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
    assert Traced(LLAMA).shapes("before quantizing")
    assert not Traced(saved).shapes("before quantizing")


def test_fused_experts_stay_16_bit_and_take_adapters_by_their_former_names():
    traced = Traced(MIXTRAL, kbit_prep="none", lora_attn=False, lora_r=4)
    assert traced.loaded_bytes(words="experts") == LAYERS * 4 * 3 * WIDTH * 512 * 2
    # peft doubles the rank of the fused gate and up projection.
    assert traced.trainable == LAYERS * 4 * (8 * (WIDTH + 1024) + 4 * (512 + WIDTH))
    assert Traced(MIXTRAL, lora_targets="w1,w2,w3", lora_r=4).trainable == traced.trainable
    assert {UNQUANTIZED_EXPERTS, UNIFORM_ROUTING} <= set(traced.timeline.warnings)


def test_a_bare_weight_can_be_a_target():
    assert Traced(GPT_OSS, lora_targets="down_proj", lora_r=4).trainable == LAYERS * 4 * 4 * (512 + WIDTH)


def test_a_scan_in_plain_pytorch_is_said_to_be_one():
    assert PLAIN_SCAN in Traced(HYBRID).timeline.warnings
    assert not Traced(LLAMA).timeline.warnings


def test_an_unusual_use_of_a_model_is_pointed_out():
    (warning,) = Traced(decoder("camembert")).timeline.warnings
    assert "--head mlm" in warning
    (warning,) = Traced(decoder("cohere", max_position_embeddings=32)).timeline.warnings
    assert "64 tokens is past the 32" in warning


def test_an_encoder_decoders_logits_follow_the_target():
    assert (2, 24, WORDS) in Traced(T5, target_len=24, autocast="bf16").shapes("logits")


def test_an_untied_t5_has_a_head_of_its_own():
    tied, untied = (Traced(T5 | {"tie_word_embeddings": each}).timeline.parameters for each in (True, False))
    assert untied - tied == WORDS * WIDTH


def test_a_buffer_takes_its_own_runs_dtype():
    for dtype, item_bytes in {"fp32": 4, "bf16": 2}.items():
        traced = Traced(_BART | {"vocab_size": WORDS}, method="lora", dtype=dtype)
        assert traced.loaded_bytes(words="final_logits_bias") == WORDS * item_bytes


def test_autocast_holds_its_copies_of_an_einsums_weights_through_the_forward_pass():
    traced = Traced(XLNET, dtype="fp32", autocast="bf16", trainer="manual", **_PLAIN)
    live = live_at_peak(traced.timeline, traced.point, "central_activation")
    assert sum(each.count for each in live if each.label == "copy of rel_attn o") >= LAYERS


def test_a_classifier_is_trained_beside_the_adapters():
    few, many = (Traced(BERT, head="classification", num_labels=labels).trainable for labels in (2, 7))
    assert many - few == 5 * (WIDTH + 1)


def test_dpo_runs_two_rows_a_sample_and_a_reference_model_doubles_the_weights():
    by_kind = {
        kind: Traced(LLAMA, task="dpo", method="lora", dpo_reference=kind)
        for kind in ("model", "adapters", "precomputed")
    }
    assert by_kind["adapters"].shapes("input ids") == {(4, 64)}
    assert by_kind["model"].loaded_bytes() == 2 * by_kind["adapters"].loaded_bytes()
    for kind, passes in {"model": 2, "adapters": 2, "precomputed": 1}.items():
        windows = [window for window, _ in groupby(section.window for section in by_kind[kind].timeline.step)]
        assert windows.count("forward") == windows.count("central_activation") == passes


def test_each_gathered_sample_costs_two_copies_of_its_logits():
    fewer, more = (Traced(LLAMA, eval_batch_size=4, eval_samples=count).peaks["evaluation"] for count in (1000, 3000))
    assert (more - fewer) / 2000 == pytest.approx(2 * 64 * WORDS * 4, rel=0.001)


def test_a_short_start_halves_the_first_step_alone():
    job = job_of(LLAMA)
    timeline = trace(job, short_start=True)

    def batches(step):
        kinds = (timeline.kinds[kind] for section in step for kind, _ in section.events)
        return {kind.shape for kind in kinds if kind.label == "input ids"}

    assert (batches(timeline.first_step), batches(timeline.step)) == ({(2, 32)}, {(2, 64)})


def test_a_tensor_keeps_no_heir_alive():
    device = Device()
    old, new = (device.new(label, (4,), torch.float32) for label in ("old", "new"))
    ticket_of(old).heir, block = weakref.ref(ticket_of(new)), ticket_of(new).block
    del new
    assert not block.alive


def test_a_trace_that_fails_leaves_torch_as_it_was():
    before = torch.is_autocast_enabled, dict(os.environ)
    with pytest.raises(VramfitError, match=r"no module 'q_prog'.*Did you mean q_proj"):
        Traced(LLAMA, lora_targets="q_prog")
    assert (torch.is_autocast_enabled, dict(os.environ)) == before
    with torch.autocast("cpu"):  # CUDA's autocast would upcast this
        assert torch.ones(2, dtype=torch.bfloat16).exp().dtype == torch.bfloat16
