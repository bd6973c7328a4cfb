"""The lines of a script that make its data set."""

import glob

from vramfit.run.job import Job
from vramfit.trainers.common.data_file import HELD_OUT, DataFile
from vramfit.trainers.python.keywords import Code, call_source
from vramfit.trainers.trl.data import foreign_form, has_stray_prompt

_PAIR = '{{"prompt": "a", "chosen": " b" * {length}, "rejected": " c" * {length}}}'
_FILLER = {
    **dict.fromkeys(("dpo", "orpo", "reward"), _PAIR),
    "kto": '{{"prompt": "a", "completion": " b" * {length}, "label": True}}',
    "grpo": '{{"prompt": " a" * {length}}}',
}
_TURNS = """\
def turns(value, role):
    if not isinstance(value, (list, dict)):
        return [{"role": role, "content": value}] if value else []
    roles = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "user"}
    return [
        {"role": roles.get(each["from"], each["from"]), "content": each["value"]} if "from" in each else each
        for each in (value if isinstance(value, list) else [value])
    ]


def with_system(row, messages):
    return messages if messages[0]["role"] == "system" else turns(row.get("system"), "system") + messages


"""
_FROM_CHAT = """\
def as_example(row):
    messages = turns(row.get("messages") or row["conversations"], "user")
    return {"messages": with_system(row, messages), "tools": row.get("tools")}
"""
_FROM_CHAT_PAIR = """\
def as_example(row):
    asked = next(row[key] for key in ("prompt", "conversations", "instruction", "question", "messages") if row.get(key))
    answers = {key: turns(row[key], "assistant") for key in ("chosen", "rejected")}
    return {"prompt": with_system(row, turns(asked, "user")), **answers}
"""
_FROM_TEXT_PAIR = """\
def as_example(row):
    asked = row.get("prompt") or row.get("instruction") or row.get("question")
    prompt = "\\n".join(filter(None, (row.get("system"), asked, row.get("input"), row.get("context"))))
    return {"prompt": prompt, "chosen": row["chosen"], "rejected": row["rejected"]}
"""
_FROM_ALPACA = """\
def as_example(row):
    question = "\\n".join(str(row[key]) for key in ("instruction", "input", "context") if row.get(key))
    if not tokenizer.chat_template:
        return {"text": f"### Instruction:\\n{question}\\n\\n### Response:\\n{row['output']}"}
    turns = [("system", row["system"])] if row.get("system") else []
    for asked, answered in [*(row.get("history") or []), (question, str(row["output"]))]:
        turns += [("user", asked), ("assistant", answered)]
    return {"messages": [{"role": role, "content": words} for role, words in turns]}
"""
_TOKENIZE = """\
def tokenize(row):
    whole = row.get("input_ids") or row.get("messages") or row.get("text") or row["prompt"] + row["completion"]
    cut = {"truncation": True, "max_length": MAX_LENGTH}
    if isinstance(whole, str):
        whole = tokenizer(whole.removesuffix(tokenizer.eos_token) + tokenizer.eos_token, **cut)["input_ids"]
    elif isinstance(whole[0], dict):
        tools = json.loads(row["tools"]) if row.get("tools") and isinstance(row["tools"], str) else row.get("tools")
        whole = tokenizer.apply_chat_template(whole, tools=tools or None, return_dict=True, **cut)["input_ids"]
    return {"input_ids": whole[:MAX_LENGTH], "labels": (row.get("labels") or whole)[:MAX_LENGTH]}
"""
_CONVERSIONS = {
    "chats": _TURNS + _FROM_CHAT,
    "chat pairs": _TURNS + _FROM_CHAT_PAIR,
    "text pairs": _FROM_TEXT_PAIR,
    "instructions": _FROM_ALPACA,
}
_MAP = "dataset = dataset.map({}, remove_columns=dataset.column_names)"


def filler(job: Job, *, for_trl: bool) -> list[str]:
    run = job.run
    rows = max(run.batch_size * run.grad_accum * run.gpus, run.eval_batch_size or 0)
    lines = ["# Random tokens at the full length: the worst batch. Put your own data here, and remove max_steps."]
    if run.task in _FILLER:  # each word is at least one token, and the trainer cuts off the rest
        row = _FILLER[run.task].format(length=run.prompt_len or run.sequence_len)
        return [lines[0].replace("Random tokens", "Words"), f"dataset = Dataset.from_list([{row}] * {rows})"]
    lines.append(f"tokens = torch.randint(model.get_input_embeddings().num_embeddings, ({rows}, {run.sequence_len}))")
    if for_trl:
        return [*lines, 'dataset = Dataset.from_dict({"input_ids": tokens.tolist()})']
    return [
        *lines,
        'dataset = [{"input_ids": row, "attention_mask": torch.ones_like(row), "labels": row} for row in tokens]',
    ]


def real_data(job: Job, file: DataFile, *, for_trl: bool) -> list[str]:
    """Trainer takes only tokens. TRL makes them by itself."""
    # pandas would read an empty cell, or the word None, as no value at all.
    options = {**file.options, "keep_default_na": False if file.loader == "csv" else None}
    lines = [
        call_source(
            "dataset",
            "load_dataset",
            repr(file.loader),
            data_files=Code(ascii(glob.escape(str(file.path)))),
            **options,
            split="train",
        )
    ]
    if form := foreign_form(job, file):
        lines += ["", _CONVERSIONS[form], _MAP.format("as_example")]
    elif has_stray_prompt(job, file):
        lines.append('dataset = dataset.remove_columns("prompt")')
    if not for_trl:
        lines += ["", f"MAX_LENGTH = {job.run.sequence_len}", "", _TOKENIZE, _MAP.format("tokenize")]
    if job.run.eval_batch_size:
        lines.append(f"dataset, held_out = dataset.train_test_split(test_size={HELD_OUT}, seed=0).values()")
    return lines
