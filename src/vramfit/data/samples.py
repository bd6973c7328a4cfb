"""From a row to the texts that a trainer tokenizes, and to the parts of it that are left over."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple

from vramfit.data.columns import SHAPES, alpaca_prompt, shapes_of
from vramfit.data.lengths import Preparation
from vramfit.errors import VramfitError, quoted

if TYPE_CHECKING:
    from vramfit.data.tokenizer import Tokenizer

LABEL_CHARACTERS = 200  # an unused value up to this long is taken for an id, a source or a score
_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "user"}  # ShareGPT's
_PROMPTS = ("prompt", "conversations", "instruction", "question", "messages")  # where a pair may have its own
_CONTEXTS = ("input", "context")
_FOR_REWARDS = ("solution", "answer", "ground_truth", "reward_model")  # beside a prompt, these never reach the model
_THOUGHTS = ("reasoning_content", "reasoning", "thinking")
_MARK = "\ufdd0"  # a noncharacter, which no text holds

Message = dict[str, Any]


class Text(NamedTuple):
    words: str
    is_chat: bool  # a template writes its own special tokens


class Sample(NamedTuple):
    texts: list[Text]  # it is as long as the longest of these
    unused: dict[str, str]  # the words of each long column that none of them holds


def _message(message: object) -> Message:
    if not isinstance(message, Mapping) or not {"role", "from"} & message.keys():
        raise VramfitError(f"a message needs a role and content, and one is {quoted(message)}.")
    found = {
        {"from": "role", "value": "content"}.get(key, str(key)): each
        for key, each in message.items()
        if each is not None
    }
    parts = found.get("content")
    if isinstance(parts, list) and any(isinstance(each, Mapping) and each.get("type") != "text" for each in parts):
        raise VramfitError(
            "it holds an image or a sound, whose tokens cannot be counted. Give -s and --images instead."
        )
    return found | {"role": _ROLES.get(str(found.get("role")), found.get("role"))}


def _turns(value: object, role: str) -> list[Message]:
    """Text is one turn in this role."""
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    return [_message(each) for each in (value if isinstance(value, list) else [value])]


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, (dict, list, tuple)):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)


def _hiding_earlier_thinking(messages: list[Message]) -> tuple[list[Message], list[str]]:
    """With a mark in the place of each earlier turn's thinking, which a template would drop, and what the marks stand
    for. TRL's training templates and LLaMA-Factory's write a block in every turn, even an empty one."""
    last_question = max((index for index, each in enumerate(messages) if each["role"] == "user"), default=0)
    marked, blocks = [dict(each) for each in messages], []
    for message in marked[:last_question]:
        if message["role"] == "assistant":
            thought = "".join(str(message.pop(key, "")) for key in _THOUGHTS)
            if isinstance(content := message.get("content", ""), str):
                inline, _, answer = content.rpartition("</think>")
                thought += inline.replace("<think>", "", 1).strip("\n")
                message["content"] = _MARK + answer.lstrip("\n")
            blocks.append(f"<think>\n{thought}\n</think>\n\n")
    return marked, blocks


class _Row:
    """Remembers which of its columns were taken, so that none is dropped unnoticed."""

    def __init__(self, columns: Mapping[str, Any], tokenizer: "Tokenizer", preparation: Preparation) -> None:
        self._columns, self._tokenizer, self._preparation = columns, tokenizer, preparation
        self.left = dict(columns)

    def _take(self, column: str) -> Any:
        self.left.pop(column, None)
        return self._columns.get(column)

    def _words(self, *columns: str) -> str:
        return "\n".join(str(value) for column in columns if (value := self._take(column)) not in (None, ""))

    def _plain(self, *parts: str) -> Text:
        end = self._tokenizer.special["eos_token"]
        return Text("".join(parts) + ("" if parts[-1].endswith(end) else end), False)

    def _variables(self) -> dict[str, Any]:
        tools, more = self._columns.get("tools"), self._take("chat_template_kwargs")
        try:
            tools = json.loads(tools) if tools and isinstance(tools, str) else tools
        except (ValueError, RecursionError):
            raise VramfitError("its tools are not valid JSON.") from None
        return {"tools": tools or None, **(more if isinstance(more, Mapping) else {})}

    def _chat(self, messages: list[Message]) -> Text:
        if messages and messages[0]["role"] != "system":
            system = self._words("system") or self._preparation.default_system
            messages = _turns(system, "system") + messages if system else messages
        variables, blocks = self._variables(), list[str]()
        template = self._tokenizer.template(tools=bool(variables["tools"]))
        if "tools" in template:
            self._take("tools")
        for key in {key for message in messages for key in message if key not in template} - {"role", "content"}:
            self.left[f"{key} of a message"] = [message.get(key) for message in messages]
        if self._preparation.keeps_thinking and re.search("think|reasoning", template):
            messages, blocks = _hiding_earlier_thinking(messages)
        pieces = self._tokenizer.chat(messages, variables).split(_MARK, len(blocks))
        return Text("".join(piece + block for piece, block in zip_longest(pieces, blocks, fillvalue="")), True)

    def _exchange(self, prompt: object, answer: object) -> list[Text]:
        if not (isinstance(prompt, str) and isinstance(answer, str)):
            return [self._chat((_turns(prompt, "user") if prompt else []) + _turns(answer, "assistant"))]
        if self._preparation.as_chat:
            return self._instruction(prompt, "", answer, in_alpacas_prompt=not self._tokenizer.template())
        return [self._plain(self._words("system"), prompt, answer)]

    def _instruction(self, task: str, context: str, answer: str, *, in_alpacas_prompt: bool) -> list[Text]:
        texts, history = [], self._columns.get("history") or []
        if in_alpacas_prompt:
            texts.append(self._plain(self._words("system"), alpaca_prompt(task, context) + answer))
        if self._tokenizer.template():
            turns = []
            if isinstance(history, list) and all(isinstance(each, list) and len(each) == 2 for each in history):
                turns = [str(words) for exchange in self._take("history") or () for words in exchange]
            turns += [f"{task}\n{context}" if context else task, answer]
            roles = ("user", "assistant")
            texts.append(self._chat([{"role": roles[at % 2], "content": words} for at, words in enumerate(turns)]))
        return texts

    def _pairs(self) -> list[Text]:
        answers = [self._take(column) for column in SHAPES["pairs"]]
        column = next((each for each in _PROMPTS if self._columns.get(each)), "prompt")
        first = _turns(answers[0], "assistant")[:1]
        has_own_prompt = first and first[0]["role"] != "assistant"
        if has_own_prompt and not (column == "prompt" and isinstance(self._columns.get(column), list)):
            return [self._chat(_turns(answer, "assistant")) for answer in answers]
        is_text = isinstance(self._columns.get(column, ""), str)
        prompt = self._words(column, *_CONTEXTS) if is_text else self._take(column)
        return [text for answer in answers for text in self._exchange(prompt, answer)]

    def texts(self, shape: str) -> list[Text]:
        if shape == "pairs":
            return self._pairs()
        if shape == "alpaca":  # trainers write it in Alpaca's prompt or as a conversation
            parts = self._words("instruction"), self._words(*_CONTEXTS), self._words("output")
            return self._instruction(*parts, in_alpacas_prompt=True)
        values = [self._take(column) for column in SHAPES[shape]]
        if shape in ("messages", "conversations") and not isinstance(values[0], list):
            raise VramfitError(f"{shape} must hold a list of messages, and it holds {quoted(values[0])}.")
        if not all(isinstance(value, (str, list)) for value in values):
            raise VramfitError(f"{' and '.join(SHAPES[shape])} must hold text, or a list of messages.")
        if shape == "prompt":
            return self._exchange(*values)
        if shape == "prompts":  # an empty answer covers the template's cue for one
            self.left = {column: value for column, value in self.left.items() if column not in _FOR_REWARDS}
            return self._exchange(values[0], "")
        return [self._plain(values[0]) if isinstance(values[0], str) else self._chat(_turns(values[0], "user"))]


def sample_of(columns: Mapping[str, Any], tokenizer: "Tokenizer", preparation: Preparation) -> Sample:
    """A row of several shapes counts as the longest, since trainers differ in which they take."""
    row, (shape, *others) = _Row(columns, tokenizer, preparation), shapes_of(columns)
    texts = row.texts(shape)
    for other in (each for each in others if each != "prompts"):
        left = dict(row.left)
        with suppress(VramfitError):  # its columns then stay unused
            texts += row.texts(other)
            left = row.left
        row.left = left
    unused = {}
    for column, value in row.left.items():
        new = [words for words in _strings(value) if not any(words.strip() in text.words for text in texts)]
        if sum(map(len, new)) > LABEL_CHARACTERS:  # a column that only repeats the sample has none
            unused[column] = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return Sample(list(dict.fromkeys(texts)), unused)
