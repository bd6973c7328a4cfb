"""ms-swift hands Liger's loss a copy of the labelled hidden states, which Trainer does not."""

import pytest

RUN = "Qwen/Qwen3-0.6B --gpu A100-80GB --method full --dtype bf16 --liger --loss liger --sequence-len 4096"
SHARED = "--checkpointing reentrant --versions transformers=5.19 --format json"


@pytest.mark.parametrize("rows", [1, 2])
def test_the_copy_is_counted(rows, vramfit):
    def at_the_loss(trainer):
        return vramfit(f"explain {RUN} {SHARED} --batch-size {rows} --trainer {trainer}").json["peaks"]

    added = at_the_loss("swift")["central_activation"] - at_the_loss("transformers")["central_activation"]
    assert added == rows * 4096 * 1024 * 2
