"""A model's tokenizer and chat template, without transformers."""

import json
import os
import time
from collections.abc import Mapping
from datetime import datetime
from functools import cache, cached_property
from typing import Any, NoReturn

import tokenizers
from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from vramfit.data.tokenizer_files import REMEDY, TokenizerFiles
from vramfit.errors import VramfitError
from vramfit.files import read_json_object, read_text

_RENDER_SECONDS = 5  # for one sample, which takes a real template milliseconds


class _Generation(Extension):
    """{% generation %} marks the assistant's words for transformers, and adds none."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Sandbox(ImmutableSandboxedEnvironment):
    """Stops a template that runs on. Only a call or a loop can repeat work, and every loop begins with a call."""

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if time.monotonic() > context.get("_deadline"):
            raise TemplateError(f"it ran past the limit of {_RENDER_SECONDS} seconds")
        return super().call(context, function, *args, **kwargs)

    def timed(self, source: str) -> Template:
        tree = self.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = nodes.Call(nodes.Name("_same", "load"), [loop.iter], [], None, None, lineno=loop.lineno)
        return self.from_string(tree.set_environment(self), {"_same": lambda items: items})  # type: ignore[arg-type]


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


@cache
def _compiled(source: str) -> Template:
    """With the settings and helpers that transformers gives a template."""
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"])
    sandbox.filters["tojson"] = lambda value, ensure_ascii=False, **more: json.dumps(
        value, ensure_ascii=ensure_ascii, **more
    )
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": datetime.now().strftime}
    return sandbox.timed(source)


class Tokenizer:
    def __init__(self, files: TokenizerFiles, *, by_class: bool) -> None:
        """`by_class`: transformers 5 splits words as the tokenizer's class does, whatever the file says."""
        self.name, self._find = files.name, files.find
        config = self._find("tokenizer_config.json")  # small, so an unreachable Hub is found out soon
        if not (path := self._find("tokenizer.json")):
            raise VramfitError(f"{self.name} has no tokenizer.json. {REMEDY}")
        self._config = read_json_object(config) if config else {}
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")  # or it warns once `batch` starts its workers
        try:
            self._encoder = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise VramfitError(f"{path} is not a tokenizer ({error}). {REMEDY}") from None
        self._encoder.no_truncation()
        self._encoder.no_padding()
        if by_class and str(self._config.get("tokenizer_class")).startswith("GPT2Tokenizer"):
            spaced = bool(self._config.get("add_prefix_space"))
            self._encoder.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=spaced)

    @property
    def size(self) -> int:
        return int(self._encoder.get_vocab_size())

    @cached_property
    def special(self) -> dict[str, str]:
        """Such as eos_token, which templates read too."""
        older = None if "eos_token" in self._config else self._find("special_tokens_map.json")
        named = (read_json_object(older) if older else {}) | self._config
        words = {key: each.get("content") if isinstance(each, Mapping) else each for key, each in named.items()}
        found = {key: word for key, word in words.items() if key.endswith("_token") and isinstance(word, str)}
        # A tokenizer class can have a default that no file repeats.
        usual = (word for word in ("<|endoftext|>", "</s>", "<eos>") if self._encoder.token_to_id(word) is not None)
        return {"eos_token": next(usual, "")} | found

    @cached_property
    def _sources(self) -> dict[str, str]:
        """Its chat templates, by name."""
        source = self._config.get("chat_template")
        if path := self._find("chat_template.jinja"):
            source = read_text(path)
        elif not source and (path := self._find("chat_template.json")):
            source = read_json_object(path).get("chat_template")
        if isinstance(source, list):
            source = {each.get("name"): each.get("template") for each in source if isinstance(each, Mapping)}
        named = source if isinstance(source, Mapping) else {"default": source}
        return {name: each for name, each in named.items() if isinstance(each, str)}

    @cached_property
    def _source_for_tools(self) -> str | None:
        path = self._find("additional_chat_templates/tool_use.jinja")
        return read_text(path) if path else self._sources.get("tool_use")

    def template(self, *, tools: bool = False) -> str:
        """Its text, or nothing. PreTrainedTokenizerBase.get_chat_template takes tool_use for a row with tools."""
        return (tools and self._source_for_tools) or self._sources.get("default", "")

    def chat(self, messages: list[Any], variables: Mapping[str, Any]) -> str:
        if not (source := self.template(tools=bool(variables.get("tools")))):
            raise VramfitError(
                f"it is a conversation, and {self.name} has no chat template. Name the model's instruction-tuned "
                "version with --tokenizer."
            )
        try:
            template = _compiled(source)
        except TemplateError as error:
            raise VramfitError(f"{self.name}'s chat template is not valid ({error}). {REMEDY}") from None
        given = {"add_generation_prompt": False, **self.special, **variables}
        try:
            return template.render(given, messages=messages, _deadline=time.monotonic() + _RENDER_SECONDS)
        except Exception as error:  # a template is a program, and fails in any way that its input makes it
            raise VramfitError(f"{self.name}'s chat template refuses it ({error}).") from None

    def lengths(self, texts: list[str], *, add_special: bool) -> list[int]:
        whole = [text.encode(errors="replace").decode() for text in texts]  # JSON can hold half of a surrogate pair
        return [len(each) for each in self._encoder.encode_batch_fast(whole, add_special_tokens=add_special)]
