"""Records the lengths of the rows that Axolotl and LLaMA-Factory prepare from some small data sets.

    PYTHON -m benchmarks.row_lengths axolotl|llamafactory QWEN3

PYTHON is that of the trainer's reference environment. QWEN3 is chat_templates/qwen3.jinja in the TRL of the tests.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock

RESULTS = Path(__file__).parent / "results" / "row_lengths.json"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATES = ("smollm2", "qwen3")  # its own, and one with thinking, by LLaMA-Factory's names
_LIMIT = 4096
_SHAREGPT = {"message_property_mappings": {"role": "from", "content": "value"}, "field_messages": "conversations"}
_TAGS = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
_ONE_TURN = {"field_instruction": "prompt", "field_output": "completion", "no_input_format": "{instruction}"}
_ALPACA = {"prompt": "instruction", "response": "output"}
_PAIR = {"chosen": "chosen", "rejected": "rejected"}
# How each trainer is told of each data set.
ENTRIES: dict[str, dict[str, dict[str, Any]]] = {
    "axolotl": {
        "text": {"type": "completion"},
        "alpaca": {"type": "alpaca"},
        "prompt": {"type": _ONE_TURN | {"format": "{instruction}"}},
        "messages": {"type": "chat_template"},
        "thinking": {"type": "chat_template"},
        "sharegpt": {"type": "chat_template", **_SHAREGPT},
    },
    "llamafactory": {
        "alpaca": {},
        "history": {"columns": _ALPACA | {"system": "system", "history": "history", "query": "context"}},
        "prompt": {"columns": {"prompt": "prompt", "response": "completion"}},
        "messages": {"formatting": "sharegpt", "columns": {"messages": "messages"}, "tags": _TAGS},
        "thinking": {"formatting": "sharegpt", "columns": {"messages": "messages"}, "tags": _TAGS},
        "sharegpt": {"formatting": "sharegpt", "columns": {"messages": "conversations", "system": "system"}},
        "question pairs": {"ranking": True, "columns": {"prompt": "question", "system": "system", **_PAIR}},
        "sharegpt pairs": {
            "ranking": True,
            "formatting": "sharegpt",
            "columns": {"messages": "conversations", **_PAIR},
        },
    },
}


def rows_of(name: str) -> list[dict[str, Any]]:
    def row(size: int) -> dict[str, Any]:
        ask, more, answer = "What of the naïve cat?" * size, "It sat on 12 mats.\n" * size, "It left." * size
        thought = f"<think>\n{more.strip()}\n</think>\n\n{answer}"
        turns = [{"from": "human", "value": ask}, {"from": "gpt", "value": answer}]

        def chat(*answers: str) -> dict[str, Any]:
            exchanges = [pair for each in answers for pair in (("user", ask), ("assistant", each))]
            return {"messages": [{"role": role, "content": words} for role, words in exchanges]}

        made: dict[str, dict[str, Any]] = {
            "text": {"text": more},
            "alpaca": {"instruction": ask, "input": more, "output": answer},
            "history": {
                "system": ask,
                "history": [[ask, answer]],
                "instruction": ask,
                "context": more,
                "output": answer,
            },
            "prompt": {"prompt": ask, "completion": answer},
            "messages": chat(answer, answer),
            "thinking": chat(thought, thought, thought),
            "sharegpt": {"system": more, "conversations": turns},
            "question pairs": {"system": more, "question": ask, "chosen": answer, "rejected": ask},
            "sharegpt pairs": {"conversations": turns[:1], "chosen": turns[1], "rejected": turns[1] | {"value": ask}},
        }
        return made[name]

    return [row(size) for size in (1, 7, 30)]


def _axolotl(tokenizer: Any, template: str, path: Path, entry: dict[str, Any]) -> Iterator[int]:
    from axolotl.utils.data.wrappers import get_dataset_wrapper
    from axolotl.utils.dict import DictDefault
    from datasets import Dataset

    config = DictDefault(sequence_len=_LIMIT, train_on_inputs=False, chat_template="tokenizer_default")
    kind = entry["type"] if isinstance(entry["type"], str) else None
    rows = Dataset.from_list(json.loads(path.read_text(encoding="utf-8")))
    source = DictDefault(entry | {"path": str(path)})
    prepared, _ = get_dataset_wrapper(source, tokenizer, config, kind, rows)
    return (len(row["input_ids"]) for row in prepared)


def _llamafactory(tokenizer: Any, template: str, path: Path, entry: dict[str, Any]) -> Iterator[int]:
    sys.modules["torchaudio"] = mock.Mock(__spec__=mock.Mock())  # imported for audio data alone
    from llamafactory.data import get_dataset, get_template_and_fix_tokenizer
    from llamafactory.hparams import DataArguments, ModelArguments
    from transformers import Seq2SeqTrainingArguments

    folder = path.parent
    (folder / "dataset_info.json").write_text(json.dumps({"rows": entry | {"file_name": path.name}}))
    data = DataArguments(dataset="rows", dataset_dir=str(folder), template=template, cutoff_len=_LIMIT)
    prepared = get_dataset(
        get_template_and_fix_tokenizer(tokenizer, data),
        ModelArguments(model_name_or_path=TOKENIZER, cache_dir=str(folder)),
        data,
        Seq2SeqTrainingArguments(str(folder), use_cpu=True, report_to="none"),
        "rm" if entry.get("ranking") else "sft",
        tokenizer,
    )["train_dataset"]
    return (max(len(ids) for key, ids in row.items() if key.endswith("input_ids")) for row in prepared)


def main(trainer: str, qwen3: str) -> None:
    from transformers import AutoTokenizer

    prepare = {"axolotl": _axolotl, "llamafactory": _llamafactory}[trainer]
    lengths: dict[str, dict[str, list[int]]] = {template: {} for template in TEMPLATES}
    for template in TEMPLATES:
        tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
        if template == "qwen3":
            tokenizer.chat_template = Path(qwen3).read_text(encoding="utf-8")
        for name, entry in ENTRIES[trainer].items():
            with tempfile.TemporaryDirectory() as folder:
                (path := Path(folder) / "rows.json").write_text(json.dumps(rows_of(name)), encoding="utf-8")
                lengths[template][name] = sorted(prepare(tokenizer, template, path, entry))
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    results[trainer] = {"release": version(trainer), "lengths": lengths}
    RESULTS.write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
