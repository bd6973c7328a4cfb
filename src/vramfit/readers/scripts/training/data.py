"""Tokenizers, data sets, collators and loaders: the way by which a row's tokens reach the model."""

import ast
import re
from dataclasses import dataclass
from typing import Any

from vramfit.readers.scripts.python.machine import Call, Foreign, Machine
from vramfit.readers.scripts.python.objects import bound_parameters, member_of
from vramfit.readers.scripts.python.standard import entries_in, iterated, special
from vramfit.readers.scripts.source import Spot
from vramfit.readers.scripts.surroundings.disk import EXPORTS, Disk
from vramfit.readers.scripts.training.lengths import (
    JOINED,
    PADDED,
    ROW,
    ROWS,
    TOKEN,
    Count,
    Length,
    Tokens,
    assume,
    batch_of,
    cut,
    extreme,
    is_slice,
    joined_length,
    length_of,
    longest,
    shorter,
    tokens,
    unbounded,
    up_to,
)
from vramfit.readers.scripts.training.origins import KEEPS_ROWS, READS_ROWS, Origin, origin_of_load
from vramfit.readers.scripts.training.script import Script, each_time, given, origin_of, within
from vramfit.readers.scripts.values import (
    NONE,
    REST,
    UNKNOWN,
    Function,
    Instance,
    Items,
    Method,
    Name,
    Scope,
    Table,
    Thing,
    Unknown,
    Vague,
    Value,
    any_number_of,
    fork_of,
    is_known,
    is_list,
    one_of,
    plain_or,
    present,
    reached,
    truth,
)
from vramfit.units import round_up

IDS = "input_ids"
_SEVERAL_TEXTS = object()  # the event of a tokenizer's being given a list of them
_SPECIAL_TOKENS = 4  # the most that a tokenizer puts around a text
_MARKS = 8  # the most that a chat template puts around a turn. An image gets half
_ENCODING = ("__call__", "encode", "encode_plus", "batch_encode_plus", "apply_chat_template", "prepare_for_model")
_OF_A_TOKENIZER = re.compile(
    r"add_(special_)?tokens|(batch_)?decode|(convert|get|save|push|set|build|create)_\w+|pad|tokenize"
)
_PADDING = re.compile(r"pad_token(_id)?|(padding|truncation)_side|model_max_length")  # these change no sample's tokens
_SAME_ROWS = re.compile(
    r"shuffle|select(_columns)?|sort|take|skip|shard|flatten(_indices)?|cast(_column)?|remove_columns|add_column"
    r"|with_format|class_encode_column|align_labels_with_mapping|to_iterable_dataset|to_list|copy|__(deep)?copy__"
    r"|to|cuda|cpu|convert_to_tensors|repeat"
)
_OF_ROWS = re.compile(
    r"map|filter|(with|set)_transform|train_test_split|rename_columns?|get|pop|keys|values|items|update|setdefault"
)
_KEEPING = re.compile(r"(Long|Int)?[Tt]ensor|as_tensor|(as)?array|from_numpy|stack|pad_sequence|\w+_like|clone|list")


@dataclass(eq=False, repr=False)
class Rows(Vague, Foreign):
    """A data set, its splits, one row or a batch. Its fields are the columns and the splits that hold tokens."""

    kind: str = "rows"
    is_one: bool = False  # a row or a batch, which is iterated as a dict is
    batch: Value | None = None
    is_single: bool = False  # one row, whose other columns are taken to be texts
    origin: Origin | None = None  # where these are a file's rows, as it holds them
    is_container = True

    def _note_change(self) -> None:
        if self.origin:
            self.origin.loaded.is_changed = True

    def standing_for(self, objects: frozenset[Any]) -> "Rows | None":
        if not all(isinstance(each, Rows) and each.is_one == self.is_one for each in objects):
            return None
        ordered = sorted(objects, key=lambda each: each.born)
        for each in ordered:  # a change to the one that stands for them would not reach them
            each._note_change()
        lacking = Value(Thing("other", call=ordered[0].call))
        names = dict.fromkeys(name for each in ordered for name in each.fields)
        fields = {name: one_of(each.fields.get(name, lacking) for each in ordered) for name in names}
        return Rows(fields=fields, call=self.call, is_one=self.is_one, batch=ordered[-1].batch)

    def forget(self, py: Machine, cause: Value) -> bool:
        self._note_change()
        if IDS in self.fields:
            self.put(py, IDS, Value(tokens(py, unbounded(cause.spot, JOINED), "", self.batch)))
        return True

    def put(self, py: Machine, name: str, value: Value) -> None:
        has_tokens = name == IDS or bool(within([value], Tokens)) or bool(within([value], Rows))
        if has_tokens or name in self.fields:
            py.journal.store(self, name, value if has_tokens else None)

    def column(self, py: Machine, name: str, spot: Spot) -> Value:
        if name in self.fields:
            return present(self.fields[name])
        if name == IDS or self.batch:
            return Value(tokens(py, unbounded(self.call or spot), ROWS if self.batch else "", self.batch))
        return Value(Unknown(origin="str" * self.is_single) if self.is_one else self.copy(py, spot))

    def copy(self, py: Machine, spot: Spot, shape: str = "", batch: Value | None = None) -> "Rows":
        """With a shape, one row or a batch as a function is given it."""
        if not shape:
            return Rows(fields=dict(self.fields), call=self.call, is_one=self.is_one, batch=self.batch)
        columns = {name: each for name, each in self.fields.items() if not within([each], Rows)}
        fields = {name: Value(tokens(py, length_of(each, spot), shape, batch)) for name, each in columns.items()}
        return Rows(fields=fields, call=self.call, is_one=True, batch=batch, is_single=shape == ROW)

    def attribute(self, py: Machine, name: str, spot: Spot) -> Value | None:
        if name in (IDS, *self.fields):
            return self.column(py, name, spot)
        if EXPORTS.fullmatch(name):  # so that the disk hears of it
            return Value(Name(f"datasets.Dataset.{name}"))
        if name in ("data", "dataset"):
            return Value(self)
        return Value(Method(Value(self), name)) if _SAME_ROWS.fullmatch(name) or _OF_ROWS.fullmatch(name) else UNKNOWN

    def assign(self, py: Machine, name: str, value: Value | None, spot: Spot) -> None:
        self._note_change()
        self.put(py, name, value or NONE)

    def method(self, py: Machine, name: str, call: Call) -> Value | None:
        result, origin = self._method(py, name, call), self.origin
        if origin and result and isinstance(made := result.data, Rows):
            if KEEPS_ROWS.fullmatch(name):
                for rows in made._splits().values() if name == "train_test_split" else [made]:
                    rows.origin = origin
            elif name == "__getitem__" and not self.fields:
                made.origin = origin.of_split(call.first("").data)
        if not (_SAME_ROWS.fullmatch(name) or KEEPS_ROWS.fullmatch(name) or READS_ROWS.fullmatch(name)):
            self._note_change()
        return result

    def _method(self, py: Machine, name: str, call: Call) -> Value | None:
        key, spot = call.first(""), call.spot
        if name in ("__getitem__", "get", "pop", "setdefault"):
            return self.column(py, key.data, spot) if isinstance(key.data, str) else self._any(py, spot)
        if name == "__setitem__":
            self._set(py, key, call.arguments[1], spot)
        elif name == "update":
            for column, value in ((entries_in(py, key, spot) if call.arguments else {}) | call.keywords).items():
                self._set(py, UNKNOWN if column == REST else Value(column), value, spot)
        elif name in ("keys", "values", "items", "__entries__", "__iter__"):
            return self._listed(py, name, spot)
        elif name in ("map", "with_transform", "set_transform", "filter"):
            return self._changed(py, name, call)
        elif name == "train_test_split":
            return Value(Rows(fields={each: Value(self.copy(py, spot)) for each in ("train", "test")}, call=self.call))
        elif name.startswith("rename_column"):
            names = [plain_or(each) for each in call.values]
            pairs = (
                names[0] if names and isinstance(names[0], dict) else {str(names[:1][0]): names[-1]} if names else {}
            )
            return Value(Rows(fields={pairs.get(old, old): each for old, each in self.fields.items()}, call=self.call))
        return Value(self.copy(py, spot)) if _SAME_ROWS.fullmatch(name) else UNKNOWN

    def _splits(self) -> dict[str, "Rows"]:
        return {name: rows for name, each in self.fields.items() if (rows := given(each, Rows))}

    def _any(self, py: Machine, spot: Spot) -> Value:
        """By an index, or by a name that is not known."""
        if self.is_one:
            return one_of([*self.fields.values(), *[self.column(py, IDS, spot)] * bool(self.batch)])
        return one_of(map(Value, self._splits().values())) if self._splits() else Value(self.copy(py, spot))

    def _set(self, py: Machine, key: Value, value: Value, spot: Spot) -> None:
        if isinstance(key.data, str):
            self.put(py, key.data, value)
        elif rows := given(value, Rows):  # each split in turn
            for name in {*self.fields, *rows.fields}:
                py.journal.store(self, name, rows.fields.get(name))
        elif IDS in self.fields or within([value], Tokens):
            self.put(py, IDS, one_of([self.fields.get(IDS, value), value]))

    def _listed(self, py: Machine, name: str, spot: Spot) -> Value:
        """A row with tokens is taken to have no other columns."""
        columns = dict(self.fields) if self.is_one else {each: self.fields[each] for each in self._splits()}
        if columns or self.batch:
            table = Value(Table(columns or {IDS: self.column(py, IDS, spot)}))
            return table if name.startswith("__") else py.call(py.attribute(table, name, spot), Call([], {}, spot))
        if name == "__entries__":
            return Value(Table({REST: any_number_of([], spot)}))
        if self.is_one or name == "keys":
            return UNKNOWN
        return Value(Items([any_number_of([Value(self.copy(py, spot))])], "iterator"))

    def _changed(self, py: Machine, name: str, call: Call) -> Value:
        function = call.first("transform" if "transform" in name else "function")
        made = Rows(call=self.call)
        if self._splits():
            made.fields = {split: each._changed(py, name, call) for split, each in self._splits().items()}
        if not self._splits() or len(self._splits()) < len(self.fields):
            made.fields |= self._applied(py, name, function, call)
        if name == "set_transform":
            for column, value in made.fields.items():
                py.journal.store(self, column, value)
        return Value(made)

    def _applied(self, py: Machine, name: str, function: Value, call: Call) -> dict[str, Value]:
        named, spot = call.keywords, call.spot
        is_batched = "transform" in name or truth(named.get("batched", NONE)) is not False
        more = entries_in(py, named["fn_kwargs"], spot) if named.get("fn_kwargs", NONE).data is not None else {}

        def turn() -> Value:
            row = self.copy(py, spot, ROWS if is_batched else ROW)
            arguments = [any_number_of([])] if "input_columns" in named else [Value(row), any_number_of([])]
            result = py.call(function, Call(arguments[: 1 + ("with_indices" in named)], more, spot))
            if name == "filter":
                _assume_kept(py, function, Call([Value(row)], more, spot))
            elif result.data is not None:
                row.fields |= columns_of(py, result, spot, has_tokens=IDS in row.fields)
            return Value(row)

        row = each_time(py, spot, turn).data if function.data is not None else self
        return row.fields if isinstance(row, Rows) else {}


def _assume_kept(py: Machine, function: Value, call: Call) -> None:
    data = function.data
    if isinstance(data, Function):
        last = data.node.body if isinstance(data.node, ast.Lambda) else data.node.body[-1]
        is_one_line = isinstance(data.node, ast.Lambda) or len(data.node.body) == 1
        test = last.value if isinstance(last, ast.Return) else last
        if is_one_line and isinstance(test, ast.expr):
            with py.within(Scope(fields=bound_parameters(data, call), outer=data.scope), data.source):
                assume(py, test, True)


def columns_of(py: Machine, row: Value, spot: Spot, *, has_tokens: bool = False) -> dict[str, Value]:
    """Those with tokens, of a row or of any in a list of rows. `has_tokens` if it could replace some."""
    pending, seen, columns = [row], set[object](), dict[str, list[Value]]()
    lost = Value(tokens(py, up_to(Value(Unknown(fork=fork_of([row])), spot), JOINED * has_tokens)))
    while pending:
        objects = reached([value := pending.pop()])
        if not objects and value.data is not None and (has_tokens or value is not row):
            columns.setdefault(IDS, []).append(lost)
        for each in sorted(objects - seen, key=lambda each: each.born):
            seen.add(each)
            if isinstance(each, Items):
                pending += each
            elif isinstance(each, Table | Rows):
                entries = each if isinstance(each, Table) else each.fields
                for name, entry in entries.items():
                    if isinstance(entry.data, Rows):
                        pending.append(entry)
                    elif name == IDS or within([entry], Tokens) or (name == REST and has_tokens and IDS not in entries):
                        columns.setdefault(IDS if name == REST else name, []).append(entry)
            else:
                columns.setdefault(IDS, []).append(Value(each) if isinstance(each, Tokens) else lost)
    return {
        name: Value(tokens(py, longest(length_of(each, spot) for each in values))) for name, values in columns.items()
    }


def rows_of(py: Machine, dataset: Value, spot: Spot) -> Rows:
    """The script's own class is asked for a row."""

    def row_of(instance: Instance) -> Value:
        if member_of(instance.of.ancestors, "__getitem__"):
            return special(py, Value(instance), "__getitem__", [UNKNOWN], spot) or UNKNOWN
        return one_of(iterated(py, Value(instance), spot))

    objects = sorted(reached([dataset]), key=lambda each: each.born)
    rows = [
        each_time(py, spot, lambda: row_of(each)) if isinstance(each, Instance) else Value(each)  # noqa: B023
        for each in objects
    ]
    found = [columns_of(py, each, spot) for each in rows]
    made = Rows(call=dataset.site or spot)
    for name in {name for each in found for name in each}:
        made.fields[name] = one_of(each.get(name) or made.column(py, IDS, spot) for each in found)
    return made


def collated(py: Machine, rows: Rows, collator: Value, spot: Spot) -> Length:
    """The longest row of a batch. The script's own collator is given a batch of one."""
    if collator.data is None:
        return length_of(rows.column(py, IDS, spot), spot)

    own = collator.data.of.ancestors if isinstance(collator.data, Instance) else []
    is_mixed_in = member_of(own, "torch_call") and not member_of(own, "__call__")
    function = py.attribute(collator, "torch_call", spot) if is_mixed_in else collator

    def turn() -> Value:
        first_event = len(py.events)
        batch = py.call(function, Call([Value(Items([Value(rows.copy(py, spot, ROW))]))], {}, spot))
        if _SEVERAL_TEXTS in py.events[first_event:]:  # so the batch is larger than its setting, which is not followed
            return Value(tokens(py, unbounded(collator.site or spot, JOINED)))
        return columns_of(py, batch, collator.site or spot, has_tokens=True).get(IDS, UNKNOWN)

    return length_of(each_time(py, spot, turn), collator.site or spot)


def _may_be_several(members: Value) -> bool:
    return isinstance(members.data, list) and (len(members.data) > 1 or not is_list(members.data))


def _as_a_batch(py: Machine, rows: Value, spot: Spot) -> Length:
    """A collator is given one row. If it pads several, it makes the batch larger, which is not followed."""
    if _may_be_several(rows):
        return unbounded(spot, JOINED)
    return collated(py, Rows(fields=columns_of(py, rows, spot), call=spot), NONE, spot)


def _padded(length: Length, settings: dict[str, Value], limit: Value | None) -> Length:
    """As a tokenizer's `pad` does."""
    padding = settings.get("padding", NONE)
    if plain_or(padding, "max_length") == "max_length" or truth(settings.get("pad_to_max_length", NONE)):
        filled = up_to(limit if limit and limit.data is not None else Value(Unknown(), padding.spot), PADDED)
        length = longest([filled, length])
    multiple = settings.get("pad_to_multiple_of", NONE)
    if multiple.data is None or (length.known is None and not length.most.data.most):
        return length
    if length.known is None:
        return up_to(length.most._replace(data=Unknown(fork=fork_of([length.most]))), length.grown_by)
    if type(multiple.data) is not int or multiple.data < 1:
        return up_to(multiple._replace(data=Unknown(fork=fork_of([multiple]))))
    rounded = round_up(length.known, multiple.data)
    return length if rounded == length.known else up_to(Value(rounded, multiple.spot), length.grown_by)


@dataclass(eq=False, repr=False, kw_only=True)
class Tokenizer(Vague, Foreign):
    """Or a processor. Nothing that is done to it takes memory, but its limit and its vocabulary are read."""

    kind: str = "tokenizer"
    script: Script
    outlives_calls = False

    def standing_for(self, objects: frozenset[Any]) -> "Tokenizer | None":
        if not all(
            isinstance(each, Tokenizer) and not {"added", "model_max_length"} & {*each.fields} for each in objects
        ):
            return None
        return Tokenizer(script=self.script)

    def forget(self, py: Machine, cause: Value) -> bool:
        self.script.changes_tokenizer = True
        py.journal.store(self, "added", cause)
        return True

    def attribute(self, py: Machine, name: str, spot: Spot) -> Value | None:
        if name == "tokenizer":
            return Value(self)
        if name in _ENCODING or _OF_A_TOKENIZER.fullmatch(name):
            return Value(Method(Value(self), name))
        return self.fields.get(name) or Value(Unknown(origin="transformers.tokenizer"))

    def assign(self, py: Machine, name: str, value: Value | None, spot: Spot) -> None:
        self.script.changes_tokenizer |= not _PADDING.fullmatch(name)
        if name in ("model_max_length", "max_pixels"):
            py.journal.store(self, name, value)

    def method(self, py: Machine, name: str, call: Call) -> Value | None:
        if name == "apply_chat_template" and self.script.get("images") is self and (chat := _written_chat(call)):
            return chat
        if name in _ENCODING:
            return encoded(py, self.script, name, call, self.fields.get("model_max_length"))
        if name == "pad":
            length = _as_a_batch(py, call.first("encoded_inputs"), call.spot)
            limit = call.keywords.get("max_length") or self.fields.get("model_max_length")
            return _encoding(py, _padded(length, call.keywords, limit), ROWS, call.spot)
        if name in ("add_tokens", "add_special_tokens"):
            self.script.changes_tokenizer = True
            self._add_words(py, call)
        elif name == "__len__":
            return Value(Vocabulary(fields={"added": self.fields.get("added", Value(0))}))
        return Value(self) if name in ("__copy__", "__deepcopy__") else Value(Unknown(origin="str"))

    def _add_words(self, py: Machine, call: Call) -> None:
        """A word that it has already is counted all the same."""
        words = next(iter(call.values), NONE).data
        groups = [each.data for each in words.values()] if isinstance(words, dict) else [words]
        groups = [each if isinstance(each, list) or not isinstance(words, dict) else "" for each in groups]
        before = self.get("added", 0)
        is_counted = all(is_list(each) or isinstance(each, str) for each in groups) and is_known(before)
        added = before + sum(len(each) if is_list(each) else 1 for each in groups) if is_counted else Unknown()
        py.journal.store(self, "added", Value(added, call.spot))


@dataclass(eq=False, repr=False)
class Vocabulary(Vague, Foreign):
    """The number of a tokenizer's words, known by how many were added."""

    kind: str = "number"
    outlives_calls = False

    def method(self, py: Machine, name: str, call: Call) -> Value | None:
        return UNKNOWN

    def forget(self, py: Machine, cause: Value) -> bool:
        return True


def _encoding(py: Machine, length: Length, shape: str, spot: Spot, batch: Value | None = None) -> Value:
    fields = {name: Value(tokens(py, length, shape, batch)) for name in (IDS, "attention_mask")}
    return Value(Rows(fields=fields, call=spot, is_one=True))


@dataclass(eq=False, repr=False)
class Chat(Foreign):
    """A processor's text for a conversation that the script spells out, with the most tokens of its turns."""

    kind: str = "text"

    def forget(self, py: Machine, cause: Value) -> bool:
        return True


def _written_chat(call: Call) -> Value | None:
    """A processor's apply_chat_template, unlike a tokenizer's, gives text by default."""
    named, count = call.named("conversation"), 0
    turns = plain_or(named.pop("conversation", None))
    if truth(named.pop("tokenize", NONE)) is not False or named.keys() - {"add_generation_prompt"}:
        return None
    if len(call.arguments) > 1 or not isinstance(turns, list) or not all(isinstance(each, dict) for each in turns):
        return None
    for turn in turns:
        content = turn.get("content")
        parts = content if isinstance(content, list) else [{"text": content}]
        if turn.keys() != {"role", "content"} or not all(isinstance(each, dict) for each in parts):
            return None
        if any(each.get("type", "text") not in ("text", "image") for each in parts):
            return None
        count += _MARKS + sum(_MARKS // 2 + len(str(each.get("text", "")).encode(errors="replace")) for each in parts)
    return Value(Chat(fields={"tokens": Value(count, call.spot)}))


def _written_sample(call: Call) -> Value | None:
    """The tokens of its text, where a processor is given one such conversation and images of known sizes."""
    text, images = call.first("text"), call.keywords.get("images", NONE).data
    chat = given(text.data[0] if is_list(text.data) and len(text.data) == 1 else text, Chat)
    is_plain = not call.arguments[1:] and call.keywords.keys() <= {"text", "images", "return_tensors"}
    is_sized = is_list(images) and images and all(given(each, Picture) for each in images)
    return chat.fields["tokens"] if chat and is_plain and is_sized else None


def _note_images(py: Machine, script: Script, images: Value, spot: Spot) -> None:
    """Those of one sample, if it has several."""
    if is_list(images.data) and images.data[1:]:
        sizes = [plain_or(each.data.fields["size"]) if given(each, Picture) else None for each in images.data]
        if None in sizes:
            script.doubt(py, "images", spot, "gives a sample several, of sizes that are not known")
        else:
            py.journal.store(script, "image_count", Value(len(sizes), spot))
            py.journal.store(script, "image_size", Value("x".join(map(str, map(max, zip(*sizes, strict=False)))), spot))


@dataclass(eq=False, repr=False)
class Picture(Foreign):
    """An image of PIL's, made at a size that the script names."""

    kind: str = "picture"

    def method(self, py: Machine, name: str, call: Call) -> Value | None:
        return Value(self) if name in ("convert", "copy") else Value(Unknown(origin="PIL.Image"))

    def forget(self, py: Machine, cause: Value) -> bool:
        return True


def encoded(py: Machine, script: Script, name: str, call: Call, own_limit: Value | None) -> Value:
    """PreTrainedTokenizerBase._get_padding_truncation_strategies decides whether it cuts."""
    named, text, spot = call.keywords, call.first("text"), call.spot
    if name == "apply_chat_template" and truth(named.get("tokenize", Value(True))) is False:
        return Value(Unknown(origin="str"))
    limit = named["max_length"] if named.get("max_length", NONE).data is not None else own_limit
    is_implied = "max_length" in named and name != "apply_chat_template" and not truth(named.get("padding", NONE))
    cuts = named.get("truncation", Value(is_implied))
    length = unbounded(spot)
    if isinstance(text.data, str) and not call.arguments[1:] and not {"images", "text_pair"} & {*named}:
        added = _SPECIAL_TOKENS * (truth(named.get("add_special_tokens", Value(True))) is not False)
        length = up_to(Value(len(text.data.encode(errors="replace")) + added, spot))  # no token is under a byte
    if written := _written_sample(call):
        length, script.has_written_sample = up_to(written), True
    if REST in named or truth(cuts) is None:
        length = up_to(Value(Unknown(fork=fork_of([cuts])), spot))
    elif limit and truth(cuts) and cuts.data != "do_not_truncate":
        length = shorter(length, up_to(limit))
        if type(limit.data) is int and limit.data > (script.longest_cut or Value(0)).data:
            script.longest_cut = limit
    length = _padded(length, named, limit)
    if written or (is_list(text.data) and not text.data[1:]):
        _note_images(py, script, named.get("images", NONE), spot)
    if _may_be_several(text) and name != "apply_chat_template":
        py.events.append(_SEVERAL_TEXTS)
    batch = batch_of(within([text], Tokens))
    is_text = isinstance(text.data, str) or origin_of(text).partition(".")[0] == "str"
    is_tensor = named.get("return_tensors", NONE).data is not None
    if is_tensor and not batch:  # texts of different lengths make no tensor without padding
        is_one = is_text or truth(named.get("padding", NONE)) is False
        count = len(text.data) if is_list(text.data) and name != "apply_chat_template" else 1 if is_one else Unknown()
        py.journal.store(script, "texts", Value(count, spot))
    is_chat = name == "apply_chat_template" and is_list(text.data) and any(given(each, Table) for each in text.data)
    is_several = isinstance(text.data, list) and not is_chat
    shape = ROWS if is_tensor or is_several else ROW if is_text or is_chat or py.repeats > 1 else ""
    if name == "encode" or (name == "apply_chat_template" and not truth(named.get("return_dict", NONE))):
        return Value(
            Encoded(fields=tokens(py, length, shape or ROW, batch).fields, shape=shape or ROW, loops=py.repeats)
        )
    return _encoding(py, length, shape, spot, batch)


@dataclass(eq=False, repr=False, kw_only=True)
class Encoded(Tokens):
    """apply_chat_template gives the tokens before transformers 5, and a dict of them since."""

    def method(self, py: Machine, name: str, call: Call) -> Value | None:
        if name == "__getitem__" and isinstance(call.first("").data, str):
            return self.like(py)
        return Value(Table({IDS: self.like(py)})) if name == "__entries__" else super().method(py, name, call)


@dataclass(eq=False, repr=False)
class Collator(Foreign):
    """One of the libraries' own. Its kind is its class."""

    def forget(self, py: Machine, cause: Value) -> bool:
        return True

    def method(self, py: Machine, name: str, call: Call) -> Value | None:
        length = _as_a_batch(py, call.first("features"), call.spot)
        tokenizer = given(self.fields.get("tokenizer"), Tokenizer)
        limit = self.fields.get("max_length") or (tokenizer.fields.get("model_max_length") if tokenizer else None)
        return _encoding(py, _padded(length, self.fields, limit), ROWS, call.spot)


@dataclass(eq=False, repr=False)
class Loader(Foreign):
    kind: str = "loader"

    def attribute(self, py: Machine, name: str, spot: Spot) -> Value | None:
        return self.fields.get(name) or UNKNOWN

    def forget(self, py: Machine, cause: Value) -> bool:
        return True

    def method(self, py: Machine, name: str, call: Call) -> Value | None:
        if name != "__iter__":
            return Value(self) if name == "__enter__" else UNKNOWN
        named, spot = self.fields, self.call or call.spot
        size = named.get("batch_size", Value(1, spot))
        if named.get("batch_sampler", NONE).data is not None or REST in named:
            size = Value(Unknown(), spot)
        length = collated(py, rows_of(py, named.get("dataset", UNKNOWN), spot), named.get("collate_fn", NONE), spot)
        batch = Rows(fields={IDS: Value(tokens(py, length, ROWS, size))}, call=spot, is_one=True, batch=size)
        return Value(Items([any_number_of([Value(batch)])], "iterator"))


def of_data(py: Machine, script: Script, disk: Disk, dotted: str, call: Call) -> Value | None:
    """The functions that make a data set, a collator or a loader."""
    root, last, spot = dotted.partition(".")[0], Name(dotted).last, call.spot
    if last == "DataLoader":
        return Value(Loader(fields=call.named("dataset", "batch_size"), call=spot))
    if re.fullmatch(r"\w*DataCollator\w*|default_(data_)?collat\w+", last):
        if last.islower():
            return Collator(last).method(py, "__call__", call)
        positions = (
            "tokenizer",
            *["model"] * ("Seq2Seq" in last),
            *["padding", "max_length"] * ("Language" not in last),
        )
        fields = {key: each for key, each in call.named(*positions).items() if key != "model"}
        if "Vision" in last:
            py.journal.store(script, "images", Value(Thing(last, fields), spot))
        return Value(Collator(last, fields, spot))
    if last == "ConstantLengthDataset":
        length = up_to(call.keywords.get("seq_length", Value(1024, spot)), JOINED)
        return Value(Rows(fields={IDS: Value(tokens(py, length))}, call=spot))
    if call.subclass or not (root == "datasets" or dotted.startswith("torch.utils.data.")):
        return None
    if last in ("load_dataset", "load_from_disk", "from_pandas", "from_json", "from_csv", "from_parquet"):
        return Value(Rows(call=spot, origin=origin_of_load(call, disk) if last == "load_dataset" else None))
    if last in ("DatasetDict", "IterableDatasetDict"):
        return Value(Rows(fields={**(entries_in(py, call.first(""), spot) if call.arguments else {}), **call.keywords}))
    if last == "from_generator":
        more = entries_in(py, call.keywords["gen_kwargs"], spot) if "gen_kwargs" in call.keywords else {}
        rows = one_of(iterated(py, py.call(call.first("generator"), Call([], more, spot)), spot))
        rows = one_of(Value(each) for each in reached([rows]) if isinstance(each, Table | Rows))
        return Value(Rows(fields=columns_of(py, rows, spot), call=spot))
    first = next(iter(call.values), NONE)
    if last in ("from_list", "from_dict", "TensorDataset"):
        return Value(Rows(fields=columns_of(py, first, spot) if within([first], Tokens) else {}, call=spot))
    if last in ("concatenate_datasets", "interleave_datasets", "ConcatDataset", "Subset", "random_split"):
        return Value(rows_of(py, one_of(first.data) if isinstance(first.data, list) else first, spot))
    return None


def of_tokens(py: Machine, dotted: str, call: Call) -> Value | None:
    """The functions of Python, torch and numpy that are given tokens, or their counts."""
    last, first, spot = Name(dotted).last, call.first(""), call.spot
    if dotted in ("max", "min") and "key" not in call.keywords and within(call.arguments, Count):
        return extreme(dotted, call.arguments if call.arguments[1:] else iterated(py, first, spot))
    if last == "randint" and call.arguments and is_list(shape := call.arguments[-1].data) and len(shape) == 2:
        return Value(tokens(py, up_to(shape[1]), ROWS, shape[0]))
    is_array = dotted.startswith(("torch.", "numpy."))
    if not (is_array or dotted in ("sum", "list", "itertools.chain", "itertools.chain.from_iterable")):
        return None
    if is_array and last in ("full", "zeros", "ones") and (counts := within([first], Count)):
        return Value(tokens(py, counts[-1].length, ROWS if is_list(first.data) and first.data[1:] else ROW))
    if not (found := within(call.values, Tokens)):
        return None
    batch = batch_of(found)
    if _KEEPING.fullmatch(last):
        if isinstance(first.data, Tokens):
            return first.data.like(py)
        is_row = all(each.shape == TOKEN for each in found)
        is_doubled = is_list(first.data) and first.data[1:] and not is_row
        length = unbounded(spot, JOINED) if is_doubled else length_of(first, spot)
        return Value(tokens(py, length, ROW if is_row else ROWS, batch)) if is_array else None
    if last in ("cat", "concat", "concatenate", "hstack") and is_list(first.data):
        return Value(tokens(py, joined_length(py, first.data, spot), found[0].shape, batch and UNKNOWN))
    if dotted == "sum" and len(call.arguments) == 1:
        return UNKNOWN
    return Value(tokens(py, unbounded(spot, JOINED), ROW if not is_array else "", batch))


def of_a_list(py: Machine, owner: Value, name: str, call: Call) -> Value | None:
    """A list that gathers tokens one by one, and is then cut."""
    members = reached(owner.data)
    if name != "__getitem__" or not is_slice(key := call.first("")) or not members:
        return None
    if not all(isinstance(each, Tokens) and each.shape == TOKEN for each in members):
        return None
    return Value(tokens(py, cut(py, unbounded(call.spot, JOINED), key, call.spot), ROW))
