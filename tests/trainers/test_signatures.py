"""Every keyword of the calls that set a run up is sorted, by the signatures of the installed libraries."""

import dataclasses
import inspect
import re

import pytest

from vramfit.trainers.python.keywords import ARGUMENTS, LOADER, LORA, QUANTIZATION, TRAINER, keywords_of
from vramfit.trainers.python.signatures import doubtful, signature

TASKS = {"SFT": "sft", "DPO": "dpo", "GRPO": "grpo", "KTO": "kto", "ORPO": "orpo", "Reward": "reward"}
# Read from transformers 4.46 and 4.57, and from TRL 0.7, 0.9, 0.12, 0.19 and 0.24.
OLDER = {
    LOADER: """
        _adapter_model_path _fast_init from_flax from_tf load_in_4bit load_in_8bit low_cpu_mem_usage mirror
        offload_state_dict resume_download use_auth_token use_flash_attention_2""",
    TRAINER: """
        beta chars_per_token dataset_batch_size dataset_kwargs dataset_num_proc dataset_text_field disable_dropout
        embedding_func embedding_tokenizer eval_packing force_use_ref_model generate_during_eval infinite
        is_encoder_decoder label_pad_token_id label_smoothing loss_type max_length max_prompt_length max_seq_length
        max_target_length model_adapter_name model_init_kwargs neftune_noise_alpha num_of_sequences packing
        padding_value precompute_ref_log_probs ref_adapter_name ref_model_init_kwargs reference_free tokenizer
        truncation_mode""",
}


def keywords_in(function):
    """Its parameters, and what it takes out of its **kwargs."""
    parameters = inspect.signature(function).parameters.values()
    named = {each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
    return named - {"self"} | set(re.findall(r'\bkwargs\.(?:pop|get)\(\s*"(\w+)"', inspect.getsource(function)))


def of_trl(title, kind):
    return getattr(pytest.importorskip("trl.experimental.orpo" if title == "ORPO" else "trl"), title + kind)


def fields_of(config):
    return {each.name for each in dataclasses.fields(config) if each.init}


@pytest.mark.slow
def test_the_loaders_keywords_are_sorted():
    transformers = pytest.importorskip("transformers")
    real = keywords_in(transformers.PreTrainedModel.from_pretrained)
    real |= keywords_in(transformers.AutoModelForCausalLM.from_pretrained)
    assert {"dtype", "gguf_file", "code_revision"} < real <= signature(LOADER).known
    real = keywords_in(transformers.BitsAndBytesConfig.__init__)
    assert {"load_in_4bit"} < real <= signature(QUANTIZATION).known
    assert fields_of(pytest.importorskip("peft").LoraConfig) == signature(LORA).known


@pytest.mark.slow
def test_the_trainers_keywords_are_sorted_and_none_is_invented():
    transformers = pytest.importorskip("transformers")
    trainers = [transformers.Trainer, transformers.Seq2SeqTrainer, *(of_trl(title, "Trainer") for title in TASKS)]
    real = set().union(*(keywords_in(each.__init__) for each in trainers), keywords_in(transformers.Trainer.train))
    real -= {"trial", "ignore_keys_for_eval"}
    assert signature(TRAINER).known == real | set(OLDER[TRAINER].split())


@pytest.mark.slow
@pytest.mark.parametrize("title", TASKS)
def test_each_configs_fields_are_sorted(title):
    real = fields_of(of_trl(title, "Config")) | fields_of(pytest.importorskip("transformers").Seq2SeqTrainingArguments)
    assert real - signature(ARGUMENTS, task=TASKS[title]).known == set()


@pytest.mark.parametrize("call", OLDER)
def test_older_releases_keywords_are_sorted(call):
    assert set(OLDER[call].split()) - signature(call).known == set()


@pytest.mark.parametrize(
    ("call", "harmless", "others"),
    [
        (LOADER, "token dtype low_cpu_mem_usage pad_token_id", "num_hidden_layers output_attentions gguf_file"),
        (QUANTIZATION, "load_in_4bit llm_int8_threshold", "llm_int8_has_fp16_weight bnb_2bit"),
        (LORA, "r lora_alpha", "lora_next_year"),
        (ARGUMENTS, "seed packing", "next_years_field num_generations"),
        (TRAINER, "model tokenizer", "rollout_func teacher_model"),
    ],
)
def test_a_keyword_that_is_not_sorted_or_not_modelled_is_doubtful(call, harmless, others):
    assert set(doubtful(call, f"{harmless} {others}".split())) == set(others.split())


def test_a_library_sorts_its_own_keywords_for_itself_alone():
    assert doubtful(LOADER, ["random_state", "max_seq_length"], keywords_of("unsloth")) == {}
    assert set(doubtful(LOADER, ["random_state", "max_seq_length"])) == {"random_state", "max_seq_length"}
