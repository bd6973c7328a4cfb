"""Each kind of model is planned as it is built, or refused."""

import pytest

from vramfit.cluster.offload.accesses import accesses_of
from vramfit.cluster.parallel.activations import layer_bytes
from vramfit.cluster.parallel.layout import Training
from vramfit.estimator import prepare
from vramfit.models.lookup import load_model

EXPERTS = "meta-llama/Llama-3.1-8B --set model_type=mixtral --set num_experts=4 --set experts_per_token=2"
PARALLEL, OFFLOAD = "parallel --global-batch 64 --gpu H100 --gpus 8", "offload --gpu H100 --gpus 2"


@pytest.mark.parametrize("command", [PARALLEL, OFFLOAD])
@pytest.mark.parametrize(
    ("model", "said"),
    [("bert-base", "is an encoder,"), ("t5-small", "is an encoder-decoder"), ("transformer-xl-base", "relative")],
)
def test_other_kinds_are_refused(vramfit, command, model, said):
    result = vramfit(command, model)
    assert (result.code, result.out) == (2, "") and said in result.err


def test_experts_are_offloaded_but_not_laid_out(vramfit):
    refused, found = vramfit(f"{PARALLEL} {EXPERTS}"), vramfit(f"{OFFLOAD} {EXPERTS} --format json").json
    assert refused.code == 2 and "mixture of experts" in refused.err
    assert found["plan"]["chunks"] * found["plan"]["chunk_size"] - found["plan"]["waste"] == found["parameters"] > 24e9


def test_gpt3_on_a_thousand_gpus(vramfit):
    line = "parallel gpt3-davinci --gpu A100-80GB --gpus 1024 --global-batch 1536 -s 2048"
    best = vramfit(f"{line} --format json").json["layouts"][0]
    assert best["tensor"] * best["pipeline"] >= 16
    assert "--position-embedding-type rope" not in vramfit(f"{line} --emit megatron").out


def test_a_parallel_block_keeps_one_input_for_attention_and_the_mlp():
    training = Training(spec=load_model("gpt-j-6b").spec, sequence_len=8, global_batch=1)
    saved = {each.label: each.bytes for each in layer_bytes(training, 1, False).saved}
    assert saved["inputs of the norms"] == saved["inputs of attention and the MLP"] == 8 * 4096 * 2


@pytest.mark.parametrize("checkpointing", [False, True])
def test_parameters_are_read_as_transformers_reads_them(checkpointing):
    model = load_model("meta-llama/Llama-3.2-1B", ["num_layers=4"])
    accesses = accesses_of(prepare(model, {"method": "full", "gpu": "H100", "checkpointing": checkpointing}))
    names = ("input_layernorm", "q_proj", "k_proj", "v_proj", "o_proj")
    names += ("post_attention_layernorm", "gate_proj", "up_proj", "down_proj")
    # The embedding is tied to the head, so neither is in a chunk.
    assert [label.split(".")[-2] for label in accesses.labels] == [*names * 4, "norm"]
    top = list(range(27, 36))
    expected = [*range(37), 36, *top * checkpointing, *reversed(top)]
    assert [index for (index,) in accesses.steps[: len(expected)]] == expected
