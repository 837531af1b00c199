"""Holds a reply to a JSON schema, a regex or a tool-call format, with llguidance."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par

from tsrun.devices.quota import default_threads
from tsrun.errors import RequestError
from tsrun.text.formats import END_THINK, THINK, CallFormat, Parameters, Thinking
from tsrun.text.tokenizer import Tokenizer
from tsrun.text.tools import Schema, Tool, Toolset, check_size

# Spaced as templates write JSON. Free spacing lets a weak model write blanks until its limit.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ANY, SPACE = "/(?s:.*)/", r"/\n{1,3}/?"
PLAIN_OBJECT = {
    *("type", "properties", "required", "additionalProperties"),
    *("title", "description", "$schema", "$defs", "definitions"),
}
LIMITS = LLParserLimits(verbose_errors=False)  # verbose ones quote the reply
LEAST_IN_PARALLEL, MOST_THREADS = 4, 8


@cache
def _threads() -> LLExecutor:
    return LLExecutor(min(MOST_THREADS, default_threads()))


class Matcher:
    """One reply's place in its grammar. The releases of llguidance that run on glibc 2.28 know only one end token."""

    def __init__(self, vocabulary: LLTokenizer, grammar: str, eos_ids: list[int]) -> None:
        self._ends, self._end = [token for token in eos_ids if token < vocabulary.vocab_size], vocabulary.eos_token
        self._matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LIMITS)
        self._size = vocabulary.vocab_size
        self.unforced = 0  # tokens since `forced` last found any
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = " ".join(self._matcher.get_error().split())[:300]
            raise RequestError(f"the schema, regex or tools cannot be enforced: {cause}. Mend or simplify them.")

    def _with_ends(self, bits: bytes | memoryview) -> bytearray:
        mask = bytearray(bits)
        may_end = mask[self._end >> 3] >> (self._end & 7) & 1
        for token in self._ends:
            mask[token >> 3] = mask[token >> 3] & ~(1 << (token & 7)) | may_end << (token & 7)
        return mask

    @staticmethod
    def next_masks(matchers: list["Matcher"]) -> list[bytearray]:
        """For each, a bit for every token that may come next. One mask can take a millisecond."""
        if len(matchers) < LEAST_IN_PARALLEL:
            return [each._with_ends(each._matcher.compute_bitmask()) for each in matchers]
        rows = allocate_token_bitmask(len(matchers), matchers[0]._size)
        fill_next_token_bitmask_par(_threads(), [(each._matcher, row) for row, each in enumerate(matchers)], rows)
        return [each._with_ends(row.data) for each, row in zip(matchers, rows, strict=True)]

    def masks_after(self, draft: list[int]) -> Iterator[bytearray]:
        """One after each drafted token, for as long as the reply could go on."""
        ahead = self._matcher.deep_copy() if draft else self._matcher
        for token in draft:
            if token < 0 or token in self._ends or not ahead.try_consume_tokens([token]):
                return
            yield self._with_ends(ahead.compute_bitmask())

    def forced(self) -> list[int]:
        """The tokens that must come next."""
        tokens = self._matcher.compute_ff_tokens()
        self.unforced *= not tokens
        return tokens

    def allows(self, tokens: list[int]) -> int:
        """How many of the tokens could come next."""
        return self._matcher.validate_tokens(tokens)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(self._end if token in self._ends else token)
        self.unforced += 1
        self._check()


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def _closed(schema: Any) -> Any:
    """Holds an object to the properties that it lists, unless its schema says anything about others."""
    if not isinstance(schema, dict):
        return schema
    if "items" in schema:
        schema = schema | {"items": _closed(schema["items"])}
    listed, required = schema.get("properties"), schema.get("required", [])
    if not (listed and isinstance(listed, dict) and isinstance(required, list) and set(schema) <= PLAIN_OBJECT):
        return schema
    closed = {"additionalProperties": False} if set(map(str, required)) <= set(listed) else {}
    return closed | schema | {"properties": {name: _closed(value) for name, value in listed.items()}}


class _Writer:
    """Builds a grammar in llguidance's dialect of Lark. Methods return expressions."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: LLTokenizer) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self.rules: list[str] = []

    def _rule(self, body: str, kind: str = "rule", attribute: str = "") -> str:
        name = f"{kind}_{len(self.rules)}"
        self.rules.append(f"{name}{attribute}: {body}")
        return name

    def _parts(self, text: str) -> list[str | int]:
        """Control tokens have no text in llguidance, and are named by number."""
        parts: list[str | int] = []
        start = 0
        for found in self._tokenizer.added_pattern.finditer(text):
            if self._vocabulary.is_special_token(token := self._tokenizer.added[found[0]]):
                parts += (text[start : found.start()], token)
                start = found.end()
        return [*parts, text[start:]]

    def literal(self, text: str) -> str:
        parts = (part for part in self._parts(text) if part != "")
        return " ".join(_quote(part) if isinstance(part, str) else f"<[{part}]>" for part in parts)

    def free(self, marker: str) -> str:
        """Any text without the marker."""
        return self._rule(f"{ANY} & ~({ANY} {_quote(marker)} {ANY})", "TEXT")

    def until(self, ending: str, text: str = ANY) -> str:
        """Text, and then the first occurrence of the ending."""
        head, *controls = self._parts(ending.rstrip())
        assert isinstance(head, str)
        if controls and text == ANY:
            text = self.free(ending.strip())  # the parser would not tell the marker spelled out from its token
        terminal = self._rule(f"{text} {_quote(head) * bool(head)}", "TEXT")
        return f"{self._rule(terminal, attribute='' if controls else '[lazy]')} {self.literal(ending[len(head) :])}"

    def json(self, schema: Schema, strict: bool = True) -> str:
        options = JSON_STYLE | {"lenient": not strict}
        return self._rule(f"%json {json.dumps(_closed(schema) | {'x-guidance': options}, ensure_ascii=False)}")

    def regex(self, pattern: str) -> str:
        escaped = re.sub(r"\\.|[/\n]", lambda m: {"/": r"\/", "\n": r"\n"}.get(m[0], m[0]), pattern, flags=re.DOTALL)
        return f"/{escaped}/"

    def _string(self, schema: Schema, ending: str, strict: bool) -> str:
        """A string that is written bare, between tags."""
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(values, list):
            return _either(self.literal(value + ending) for value in values if isinstance(value, str))
        if strict and (unmet := sorted({"pattern", "format"} & set(schema))):
            raise RequestError(
                f"this model writes string arguments bare, so their {unmet[0]} cannot be enforced. "
                "Remove it from the tool's schema, or turn strict off."
            )
        least, most = schema.get("minLength", 0), schema.get("maxLength", "")
        return self.until(ending, self.regex(f"(?s:.{{{least},{most}}})") if least or most != "" else ANY)

    def _tagged(self, tool: Tool, tags: Parameters) -> str:
        shared = {key: tool.parameters[key] for key in ("$defs", "definitions") if key in tool.parameters}
        written = []
        for name in tool.properties:
            options = []
            for schema in tool.alternatives(name):
                if schema.get("type") == "string":
                    between, value = tags.between, self._string(schema, tags.after, tool.strict)
                else:
                    between = tags.between_json or tags.between
                    value = f"{self.json(shared | schema, tool.strict)} {self.literal(tags.after)}"
                options.append(f"{self.literal(tags.before + name + between)} {value}")
            written.append(_either(options) + "?" * (name not in tool.parameters.get("required", ())))
        return " ".join(written)

    def _call(self, name: str, tool: Tool, form: CallFormat) -> str:
        if form.parameters:
            arguments = self._tagged(tool, form.parameters)
        else:
            empty = {"additionalProperties": False} if tool.parameters.get("properties") == {} else {}
            arguments = self.json(empty | tool.parameters, tool.strict)
        number = "/:[0-9]{1,4}/" * form.numbered
        head = f"{self.literal(form.before + name)} {number} {self.literal(form.between)}"
        return self._rule(f"{head} {arguments} {self.literal(form.after)}")

    def calls(self, form: CallFormat, offered: Toolset, preamble: bool) -> str:
        call = self._rule(_either(self._call(name, tool, form) for name, tool in offered.tools.items()))
        rest = self._rule(f"{call}{'+' * (offered.parallel and form.shared_block)} {self.literal(form.closer)}")
        if not form.opener:
            return rest
        opener = self.literal(form.opener)
        more = f'("\\n" {opener} {rest})*' * (offered.parallel and not form.shared_block)
        return f"{self.until(form.opener) if preamble else opener} {rest} {more}"


def reply_matcher(
    tokenizer: Tokenizer, thinking: Thinking, form: CallFormat | None, offered: Toolset, schema: Any, regex: Any
) -> Matcher:
    """The reply may think first. Its answer is then calls, or text of the given shape, as `offered` allows."""
    if schema is not None and regex is not None:
        raise RequestError("a JSON schema and a regex cannot both be enforced. Give only one of them.")
    if not (isinstance(schema, dict | None) and isinstance(regex, str | None)) or regex == "":
        raise RequestError("a JSON schema is an object, and a regex is a string that is not empty.")
    check_size("the schema or regex", schema or regex)
    writer, answers = _Writer(tokenizer, tokenizer.guidance), []
    shaped = schema is not None or regex is not None
    if form and offered.tools:
        answers.append(writer.calls(form, offered, preamble=not (offered.required or shaped)))
    if shaped and not offered.required:
        answers.append(writer.json(schema or {}) if regex is None else writer.regex(regex))
    elif form and not offered.required:
        answers.append(writer.free(form.opener) if form.opener else r"/\s*[^\s{](?s:.*)/")
    thought = ""
    if thinking != "closed":
        thought = f"{writer.until(END_THINK)} {SPACE}"
        thought = thought if thinking == "open" else f"({writer.literal(THINK)} {thought})?"
    return Matcher(
        tokenizer.guidance, "\n".join([f"start: {thought} {_either(answers)}", *writer.rules]), tokenizer.eos_ids
    )
