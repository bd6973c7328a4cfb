"""The lines of a script that make its data set."""

from vramfit.readers.emit.code import Code, call
from vramfit.run.job import Job
from vramfit.trainers.common.data_file import HELD_OUT, DataFile

_PAIR = '{{"prompt": "a", "chosen": " b" * {length}, "rejected": " c" * {length}}}'
_FILLER = {
    **dict.fromkeys(("dpo", "orpo", "reward"), _PAIR),
    "kto": '{{"prompt": "a", "completion": " b" * {length}, "label": True}}',
    "grpo": '{{"prompt": " a" * {length}}}',
}
_FROM_SHAREGPT = """\
def as_example(row):
    roles = {"human": "user", "gpt": "assistant"}
    turns = [("system", row["system"])] if row.get("system") else []
    turns += [(each.get("from") or each["role"], each.get("value") or each.get("content")) for each in row[%r]]
    messages = [{"role": roles.get(role, role), "content": words} for role, words in turns]
    return {"messages": messages, "tools": row.get("tools")}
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
    if isinstance(whole, str):
        whole = tokenizer(whole.removesuffix(tokenizer.eos_token) + tokenizer.eos_token)["input_ids"]
    elif isinstance(whole[0], dict):
        tools = json.loads(row["tools"]) if row.get("tools") and isinstance(row["tools"], str) else row.get("tools")
        whole = tokenizer.apply_chat_template(whole, tools=tools or None, return_dict=True)["input_ids"]
    return {"input_ids": whole[:MAX_LENGTH], "labels": (row.get("labels") or whole)[:MAX_LENGTH]}
"""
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


def _conversion(job: Job, file: DataFile) -> str | None:
    """The function that gives a row one of TRL's forms, where it has none."""
    if not job.objective.supervised or file.has("input_ids") or file.has("prompt", "completion"):
        return None
    if column := next(filter(file.is_chat, ("messages", "conversations")), None):
        return None if column == "messages" and "role" in file.row[column][0] else _FROM_SHAREGPT % column
    return _FROM_ALPACA if file.has("instruction", "output") and not file.has("text") else None


def real_data(job: Job, file: DataFile, *, for_trl: bool) -> list[str]:
    """Trainer takes only tokens. TRL makes them by itself."""
    # pandas would read an empty cell, or the word None, as no value at all.
    options = {**file.options, "keep_default_na": False if file.loader == "csv" else None}
    lines = [
        call(
            "dataset",
            "load_dataset",
            repr(file.loader),
            data_files=Code(ascii(str(file.path))),
            **options,
            split="train",
        )
    ]
    if conversion := _conversion(job, file):
        lines += ["", conversion, _MAP.format("as_example")]
    if not for_trl:
        lines += ["", f"MAX_LENGTH = {job.run.sequence_len}", "", _TOKENIZE, _MAP.format("tokenize")]
    if job.run.eval_batch_size:
        lines.append(f"dataset, held_out = dataset.train_test_split(test_size={HELD_OUT}, seed=0).values()")
    return lines
