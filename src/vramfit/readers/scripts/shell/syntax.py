"""Shell text as statements, parsed by tree-sitter-bash. Words stay text, since bash expands them as text."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from vramfit.errors import VramfitError
from vramfit.readers.scripts.source import Source, Spot

if TYPE_CHECKING:
    from tree_sitter import Node, Parser

# The grammar splits `$a/$b.$c` in two and rejects some valid expansions, so it is shown plain letters in their place.
_EXPANSION = re.compile(r"""\$\w+|\$\{[^{}'"`\n]*\}|\$\(\((?:[^()'"`\n]|\([^()'"`\n]*\))*\)\)|[^\t\n -~]""")
_BLANK = re.compile(r"`#[^`\n]*`|\xa0")
_OPENING = re.compile(r"""\\.|\$'|\$\{|[(){}'"`]|\$\(""", re.S)
_CLOSERS = {"(": ")", "$(": ")", "${": "}", '"': '"', "`": "`"}
_SIMPLE = ("command", "declaration_command", "unset_command", "variable_assignment", "variable_assignments")
_LISTS = ("&&", "||")
_MOST_REPAIRS = 8


class Code(NamedTuple):
    text: str
    place: Spot
    is_verbatim: bool = True  # else the script put it together, and every part of it is placed at the whole

    @classmethod
    def of(cls, source: Source, span: tuple[int, int] | None = None) -> "Code":
        spot = Spot(source, span or (0, len(source.text)))
        return cls(spot.text, spot)

    def part(self, start: int, end: int | None = None) -> "Code":
        start, end, _ = slice(start, end).indices(len(self.text))
        if not self.is_verbatim:
            return self.derived(self.text[start:end])
        offset = self.place.span[0]
        return Code(self.text[start:end], Spot(self.place.source, (offset + start, offset + end)))

    def derived(self, text: str) -> "Code":
        return Code(text, self.place, False)


class Redirect(NamedTuple):
    operator: str  # with its descriptor. A here-document is `<<`, or `<<'` if it is not expanded
    target: Code


@dataclass(eq=False)
class Statement:
    kind: str
    code: Code
    words: list[Code] = field(default_factory=list)
    blocks: list[list["Statement"]] = field(default_factory=list)
    redirects: list[Redirect] = field(default_factory=list)


def closing(code: Code, start: int) -> int:
    """The end of the quotation, expansion or parenthesis that opens at `start`."""
    text, expected, at = code.text, list[str](), start
    while found := _OPENING.search(text, at):
        mark, at, inside = found[0], found.end(), expected[-1] if expected else ""
        if mark == inside or (mark == "$'" and inside == "'"):
            expected.pop()
        elif mark in ("'", "$'") and inside not in ('"', "`"):
            if not (rest := re.compile(r"[^']*'" if mark == "'" else r"(?s)(\\.|[^'\\])*'").match(text, at)):
                break
            at = rest.end()
        elif mark in _CLOSERS and inside != "`" and (mark != "(" or inside in ("", ")")):
            expected.append(_CLOSERS[mark])
        if not expected:
            return at
    raise VramfitError(f"{code.part(start).place.place}: this quote or bracket is never closed.")


def masked(code: Code) -> str:
    """With a letter for every character that is quoted or in an expansion."""
    parts, at = [], 0
    while found := re.compile(r"""(?s)\\.|\$[({']|['"`]""").search(code.text, at):
        end = found.end() if found[0][0] == "\\" else closing(code, found.start())
        parts += [code.text[at : found.start()], "x" * (end - found.start())]
        at = end
    return "".join(parts) + code.text[at:]


@cache
def _parser() -> "Parser":
    import tree_sitter_bash
    from tree_sitter import Language, Parser

    return Parser(Language(tree_sitter_bash.language()))


def parse_shell(code: Code) -> list[Statement]:
    text = _BLANK.sub(lambda found: " " * len(found[0]), code.text)
    for _ in range(3):  # of nested expansions. What is left is ASCII, so that a byte's offset is a character's
        text = _EXPANSION.sub(lambda found: "x" * len(found[0]), text)
    shown = bytearray(f"{text}\n".encode())
    for _ in range(_MOST_REPAIRS):
        root = _parser().parse(bytes(shown)).root_node
        if not (ends := list(_missed_line_ends(root, shown))):
            return _Converter(code, text).block([root] if root.is_error else root.children)
        for at in ends:
            shown[at] = ord(";")
    return [Statement("unread", code, blocks=[[]])]


def _missed_line_ends(root: "Node", shown: bytearray) -> Iterator[int]:
    """The grammar takes a line of assignments, such as `A=1 B=2`, for the start of the next line's command."""
    nodes = [root]
    while nodes:
        node = nodes.pop()
        parts = [each for each in node.children if each.type != "comment"]
        nodes += parts
        for first, second in pairwise(parts if node.type in _SIMPLE else ()):
            if re.search(rb"(?<!\\)\n", shown[first.end_byte : second.start_byte]):
                yield first.end_byte


def _listed(operator: str, left: Statement, right: Statement) -> Statement:
    """After a redirection the grammar nests lists and pipelines as it meets them, and not by precedence."""
    if right.kind in _LISTS:
        return _listed(right.kind, _listed(operator, left, right.blocks[0][0]), right.blocks[1][0])
    if operator == "|" and left.kind in (*_LISTS, "!"):
        left.blocks[-1] = [_listed("|", left.blocks[-1][0], right)]
        return left
    return Statement(operator, left.code, blocks=[[left], [right]])


def _between(nodes: Sequence["Node"], after: str, *before: str) -> list["Node"]:
    start = next((at + 1 for at, each in enumerate(nodes) if each.type == after), len(nodes))
    end = next((at for at in range(start, len(nodes)) if nodes[at].type in before), len(nodes))
    return list(nodes[start:end])


def _operands(node: "Node") -> Iterator["Node"]:
    for child in node.children:
        yield from _operands(child) if child.type.endswith("_expression") else [child]


class _Converter:
    def __init__(self, code: Code, shown: str) -> None:
        self.code, self.shown = code, shown

    def _code(self, node: "Node") -> Code:
        return self.code.part(node.start_byte, node.end_byte)

    def _words(self, nodes: Sequence["Node"], apart: Sequence[str] = ()) -> list[Code]:
        spans, joins = list[tuple[int, int]](), False
        for node in (each for each in nodes if each.type != "comment" and each.end_byte > each.start_byte):
            touches = joins and node.type not in apart and self.shown[spans[-1][1] : node.start_byte] in ("", "\\\n")
            spans.append((spans.pop()[0] if touches else node.start_byte, node.end_byte))
            joins = node.type not in apart
        return [self.code.part(*span) for span in spans]

    def block(self, nodes: Sequence["Node"]) -> list[Statement]:
        statements: list[Statement] = []
        for node in nodes:
            if node.type == "&" and statements:
                statements[-1] = Statement("&", statements[-1].code, blocks=[[statements[-1]]])
            elif node.is_named and node.type != "comment":
                statements.append(self._statement(node))
        return statements

    def _statement(self, node: "Node") -> Statement:
        if node.is_error or any(each.is_error or each.is_missing for each in node.children):
            return self._unread(node)
        convert = self._simple if node.type in _SIMPLE else getattr(self, f"_{node.type}", self._unread)
        return convert(node)

    def _unread(self, node: "Node") -> Statement:
        """With the whole commands that can be made out in it."""
        for quote in (each for each in node.children if each.type in ("'", '"', "`")):
            closing(self.code, quote.start_byte)
            break
        if self._code(node).text.startswith("'"):
            closing(self.code, node.start_byte)
        whole = [each for each in node.children if each.type in (*_SIMPLE, "list", "pipeline", "ERROR")]
        whole += [each for each in node.children if each.type.endswith("_statement")]
        return Statement("unread", self._code(node), blocks=[self.block(sorted(whole, key=lambda n: n.start_byte))])

    def _simple(self, node: "Node") -> Statement:
        parts = [node] if node.type == "variable_assignment" else node.children
        words = self._words([each for each in parts if not each.type.endswith("_redirect")])
        return self._redirected(Statement("simple", self._code(node), words), parts)

    def _redirected(self, whole: Statement, nodes: Sequence["Node"]) -> Statement:
        last = whole
        while last.kind in (*_LISTS, "|", "!"):
            last = last.blocks[-1][0]
        for node in (each for each in nodes if each.type.endswith("_redirect")):
            if node.type == "heredoc_redirect":
                whole = self._here_document(whole, last, node)
                continue
            count = 1 + (node.children[0].type == "file_descriptor")
            operator = "".join(self._code(each).text for each in node.children[:count])
            words = self._words(node.children[count:])
            last.redirects += [Redirect(operator, each) for each in words[:1]]
            last.words += words[1:] if last.kind == "simple" else []
        return whole

    def _here_document(self, whole: Statement, last: Statement, node: "Node") -> Statement:
        parts = {each.type: each for each in node.children}
        if not {"heredoc_start", "heredoc_end"} <= parts.keys() or any(each.is_error for each in node.children):
            return Statement("unread", self._code(node), blocks=[[whole]])
        lines = (parts.get("heredoc_body", parts["heredoc_end"]), parts["heredoc_end"])
        body = self.code.part(*(self.shown.rfind("\n", 0, each.start_byte) + 1 for each in lines))
        body = body.derived(re.sub(r"(?m)^\t+", "", body.text)) if "<<-" in parts else body
        is_quoted = re.search(r"""['"\\]""", self._code(parts["heredoc_start"]).text)
        last.redirects.append(Redirect("<<'" if is_quoted else "<<", body))
        last.words += self._words(node.children_by_field_name("argument"))
        whole = self._redirected(whole, node.children)
        if right := node.child_by_field_name("right"):
            return _listed("&&" if "&&" in parts else "||", whole, self._statement(right))
        for each in self.block(parts["pipeline"].children) if "pipeline" in parts else ():
            whole = _listed("|", whole, each)
        return whole

    def _redirected_statement(self, node: "Node") -> Statement:
        body = node.child_by_field_name("body")
        return self._redirected(self._statement(body) if body else Statement("simple", self._code(node)), node.children)

    def _test_command(self, node: "Node") -> Statement:
        if node.children[0].type == "[":
            return Statement("simple", self._code(node), self._words(list(_operands(node))))
        return Statement("[[", self._code(node), self._words(list(_operands(node))[1:-1], ("(", ")", *_LISTS)))

    def _list(self, node: "Node") -> Statement:
        whole, *others = self.block(node.children)
        operator = next((each.type for each in node.children if each.type in _LISTS), "|")
        for each in others:
            whole = _listed(operator, whole, each)
        return whole

    _pipeline = _list

    def _negated_command(self, node: "Node") -> Statement:
        return Statement("!", self._code(node), blocks=[self.block(node.children)])

    def _subshell(self, node: "Node") -> Statement:
        return Statement("subshell", self._code(node), blocks=[self.block(node.children)])

    def _compound_statement(self, node: "Node") -> Statement:
        if node.children[0].type == "((":
            return Statement("((", self._code(node), [self._code(node).part(2, -2)])
        return Statement("group", self._code(node), blocks=[self.block(node.children)])

    def _if_statement(self, node: "Node") -> Statement:
        otherwise: list[Statement] = []
        for clause in reversed([node, *(each for each in node.children if each.type.endswith("_clause"))]):
            parts = clause.children
            if clause.type == "else_clause":
                otherwise = self.block(parts)
            else:
                test, body = (
                    _between(parts, parts[0].type, "then"),
                    _between(parts, "then", "elif_clause", "else_clause"),
                )
                otherwise = [Statement("if", self._code(clause), [], [self.block(test), self.block(body), otherwise])]
        return otherwise[0]

    def _body(self, node: "Node") -> list[Statement]:
        return self.block(node.children_by_field_name("body")[0].children)

    def _while_statement(self, node: "Node") -> Statement:
        test = self.block(node.children[1:-1])
        test = [Statement("!", self._code(node), blocks=[test])] if node.children[0].type == "until" else test
        return Statement("while", self._code(node), blocks=[test, self._body(node), []])

    def _for_statement(self, node: "Node") -> Statement:
        if node.children[0].type == "select":
            return self._unread(node)
        has_members = any(each.type == "in" for each in node.children)
        members = (
            self._words(node.children_by_field_name("value")) if has_members else [self._code(node).derived('"$@"')]
        )
        return Statement("for", self._code(node), [self._code(node.children[1]), *members], [self._body(node)])

    def _c_style_for_statement(self, node: "Node") -> Statement:
        end = next(each for each in node.children if each.type == "))")
        head = self.code.part(node.children[1].end_byte, end.start_byte)
        if head.text.count(";") != 2:
            return self._unread(node)
        first, test, step = (
            Statement("((", head, [head.derived(each.strip() or "1")]) for each in head.text.split(";")
        )
        loop = Statement("while", self._code(node), blocks=[[test], self._body(node), [step]])
        return Statement("group", self._code(node), blocks=[[first, loop]])

    def _case_statement(self, node: "Node") -> Statement:
        items = []
        for item in (each for each in node.children if each.type == "case_item"):
            if any(each.is_error for each in item.children):
                return self._unread(node)
            ending = item.children[-1].type if item.children[-1].type in (";&", ";;&") else ";;"
            patterns, body = self._words(item.children_by_field_name("value")), self.block(_between(item.children, ")"))
            items.append(Statement(ending, self._code(item), patterns, [body]))
        return Statement("case", self._code(node), self._words(node.children_by_field_name("value")), [items])

    def _function_definition(self, node: "Node") -> Statement:
        body = self._redirected(self._statement(node.children_by_field_name("body")[0]), node.children)
        return Statement("function", self._code(node), self._words(node.children_by_field_name("name")), [[body]])
