"""The lines of a script that make its data set."""

import glob

from vramfit.data.columns import READ, SET_ASIDE
from vramfit.errors import VramfitError
from vramfit.run.job import Job
from vramfit.trainers.common.data_file import HELD_OUT, DataFile, data_files, loaded_together, one_kind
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
_MAP = "{0} = {0}.map({1}, remove_columns={0}.column_names)"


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


def _groups(job: Job) -> dict[str, list[list[DataFile]]]:
    """By the variable that holds them."""
    groups = {"dataset": data_files(job), "held_out": data_files(job, evaluation=True)}
    return {name: loaded_together(files) for name, files in groups.items() if files}


def datasets_imports(job: Job) -> list[str]:
    joined = [{files[0].loader for files in parts} for parts in _groups(job).values() if len(parts) > 1]
    is_mixed = any(len(loaders) > 1 for loaders in joined)
    return ["Dataset"] * is_mixed + ["concatenate_datasets"] * bool(joined) + ["load_dataset"]


def _loading(name: str, files: list[DataFile]) -> list[str]:
    file, paths = files[0], [glob.escape(str(each.path)) for each in files]
    # pandas would read an empty cell, or the word None, as no value at all.
    options = {**file.options, "keep_default_na": False if file.loader == "csv" else None}
    if file.hub:
        arguments = map(ascii, filter(None, (file.hub.path, file.hub.name)))
        lines = [call_source(name, "load_dataset", *arguments, **options, split=Code(ascii(file.hub.split)))]
    else:
        named = Code(ascii(paths if len(paths) > 1 else paths[0]))
        lines = [call_source(name, "load_dataset", repr(file.loader), data_files=named, **options, split="train")]
    if aside := [key for key, column in file.renames.items() if column.endswith(SET_ASIDE)]:
        lines.append(f"{name} = {name}.remove_columns({aside!a})")
    if renames := {key: column for key, column in file.renames.items() if key not in aside}:
        lines.append(f"{name} = {name}.rename_columns({renames!a})")
    return lines


def _conversion(job: Job, files: list[DataFile]) -> str | None:
    one_kind(files, "The script")
    if len(forms := {foreign_form(job, file) for file in files}) > 1:
        raise VramfitError(
            f"The script converts all rows in one way, and {files[0].path} has other columns than a later file. "
            "Save them in one form, or use --emit axolotl or llamafactory."
        )
    return _CONVERSIONS.get(forms.pop() or "")


def real_data(job: Job, *, for_trl: bool) -> list[str]:
    """Trainer takes only tokens. TRL makes them by itself."""
    groups, lines = _groups(job), []
    conversion = _conversion(job, [file for each in groups.values() for files in each for file in files])
    for name, parts in groups.items():
        names = [name] if len(parts) == 1 else [f"{name}_{number + 1}" for number in range(len(parts))]
        is_mixed = len({files[0].loader for files in parts}) > 1
        for each, files in zip(names, parts, strict=True):
            lines += _loading(each, files)
            unread = ["prompt"] * (not conversion and has_stray_prompt(job, files[0]))
            if len(parts) > 1 and not job.objective.generates:  # an id may be a number in one and text in another
                unread += [key for key in files[0].row if key not in READ and not key.endswith(SET_ASIDE)]
            if unread:
                lines.append(f"{each} = {each}.remove_columns({unread!a})")
            if is_mixed:  # each format's loader has types of its own for text
                lines.append(f"{each} = Dataset.from_list({each}.to_list())")
        if len(parts) > 1:
            lines.append(f"{name} = concatenate_datasets([{', '.join(names)}])")
    if conversion:
        lines += ["", conversion, *(_MAP.format(name, "as_example") for name in groups)]
    if not for_trl:
        lines += ["", f"MAX_LENGTH = {job.run.sequence_len}", "", _TOKENIZE]
        lines += [_MAP.format(name, "tokenize") for name in groups]
    if job.run.eval_batch_size and "held_out" not in groups:
        lines.append(f"dataset, held_out = dataset.train_test_split(test_size={HELD_OUT}, seed=0).values()")
    return lines
