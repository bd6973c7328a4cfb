import json
from pathlib import Path

import pytest

CONFIG = {
    **{"model_type": "llama", "hidden_size": 64, "intermediate_size": 128, "vocab_size": 100},
    **{"num_hidden_layers": 2, "num_attention_heads": 2, "auto_map": {"AutoModelForCausalLM": "own.LlamaForCausalLM"}},
}
LOADINGS = [
    "SFTTrainer(AutoModelForCausalLM.from_pretrained('own', trust_remote_code=TRUSTS))",
    "SFTTrainer('own', SFTConfig(model_init_kwargs={'trust_remote_code': TRUSTS}))",
    "SFTTrainer('own', SFTConfig(trust_remote_code=TRUSTS))",
]


@pytest.mark.parametrize("loading", LOADINGS)
@pytest.mark.parametrize(("trusts", "is_doubted"), [("True", True), ("False", False), ("input()", True)])
def test_a_repositorys_own_code_is_a_doubt_where_the_script_may_trust_it(check, loading, trusts, is_doubted):
    Path("own").mkdir()
    Path("own/config.json").write_text(json.dumps(CONFIG), encoding="utf-8")
    imports = "from transformers import AutoModelForCausalLM\nfrom trl import SFTConfig, SFTTrainer"
    found = check(f"{imports}\n{loading.replace('TRUSTS', trusts)}.train()").json
    assert ("trust_remote_code" in str(found["uncertain"])) == is_doubted
