"""Published chat templates: what each writes for a reply must be what the parser reads and the grammar allows."""

import json
import random
from types import SimpleNamespace

import numpy as np
import published
import pytest
import tokenizers

import tsrun
from tsrun.reply import join
from tsrun.request import Intake
from tsrun.text.tokenizer import BREAK, Tokenizer
from tsrun.text.vocabulary import take_apart

QWEN, KIMI = "<|im_end|>", "<|im_end|>"
DEEPSEEK = "<｜end▁of▁sentence｜>"
# template: the end of a turn, whether it writes reasoning, whether it writes parallel calls
TEMPLATES = {
    "Qwen2.5-0.5B-Instruct/chat_template": (QWEN, False, True),
    "Qwen3-0.6B/chat_template": (QWEN, True, True),
    "Qwen3.5-0.8B/chat_template": (QWEN, True, True),
    "Qwen3.6-35B-A3B/chat_template": (QWEN, True, True),
    "Llama-3.1-8B/chat_template": ("<|eot_id|>", False, False),
    "Llama-3.2-1B-Instruct/chat_template": ("<|eot_id|>", False, False),
    "templates/deepseek-ai-DeepSeek-V3.1": (DEEPSEEK, False, True),
    "templates/deepseek-ai-DeepSeek-V3.2": (DEEPSEEK, True, True),
    "templates/deepseek-ai-DeepSeek-V4": (DEEPSEEK, True, True),
    "templates/deepseek-ai-DeepSeek-V4-Flash-0731": (DEEPSEEK, True, True),
    "templates/moonshotai-Kimi-K2": (KIMI, False, True),
    "templates/Kimi-K2-Instruct": (KIMI, False, True),
    "templates/Kimi-K2-Thinking": (KIMI, True, True),
    "templates/MiniMax-M2": ("[e~[", True, True),
}
MARKERS = [
    *dict.fromkeys(end for end, _, _ in TEMPLATES.values()),
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<minimax:tool_call>", "</minimax:tool_call>", "｜DSML｜"),
    *(f"<｜tool▁{name}｜>" for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")),
    *(f"<|tool_call{name}|>" for name in ("s_section_begin", "_begin", "_argument_begin", "_end", "s_section_end")),
]
PARAMETERS = {
    "properties": {
        "code": {"type": "string", "maxLength": 60},
        "n": {"type": "integer", "minimum": 0, "maximum": 99},
        "unit": {"$ref": "#/$defs/Unit"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["code", "n"],
    "$defs": {"Unit": {"enum": ["c", "f"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "look", "description": "查询天气 <城市>", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "now"}},
]
ARGUMENTS = {"code": "007", "n": 42, "unit": "c", "note": ' 龘 "a"\n</tool_call> ', "flags": [True]}
QUESTION = [{"role": "user", "content": "Weather?"}]


class Family:
    """A template over a tokenizer of bytes, in which the markers are special tokens, added ones or mere text."""

    def __init__(self, name, markers="special"):
        self.end, self.thinks, self.parallel = TEMPLATES.get(name, (QWEN, False, False))
        source = published.located(f"{name}.jinja").read_text("utf-8")
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        library = tokenizers.Tokenizer(tokenizers.models.BPE({text: n for n, text in enumerate(alphabet)}, []))
        library.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        library.decoder, library.normalizer = tokenizers.decoders.ByteLevel(), tokenizers.normalizers.Replace(BREAK, "")
        library.add_special_tokens([self.end])
        if markers != "text":
            added = (marker for marker in MARKERS if marker != self.end and marker in source)
            library.add_tokens(
                [tokenizers.AddedToken(m, special=markers == "special", normalized=False) for m in added]
            )
        size = library.get_vocab_size()
        info = {"max_context": 9999, "vocabulary": size, "sampled_vocabulary": size, "eos_ids": [256], "sampling": {}}
        self.manifest = {"model": info | {"chat": {"template": source, "variables": {"bos_token": ""}}}}
        self.members = take_apart(library.to_str().encode())
        self.read = self.members.__getitem__
        self.tokenizer = Tokenizer(self)
        device = SimpleNamespace(
            page_capacity=9999, state_pages=0, plan={"page_tokens": 1}, seen_in=lambda prompt: None, takes_guides=False
        )
        self.intake = Intake(self.manifest["model"], self.tokenizer, device)
        self.options = {"tools": TOOLS, "template_options": {"enable_thinking": self.thinks}}

    def __contains__(self, member):
        return member in self.members

    def written(self, calls):
        """The reply as the template writes it, after the prompt."""
        calls = [{"id": "1", "function": {"name": name, "arguments": json.dumps(values)}} for name, values in calls]
        message = {"role": "assistant", "content": None, "reasoning_content": "Let me see.", "tool_calls": calls}
        prompt, whole = (
            self.intake.template.render(messages, str, *self.options.values())
            for messages in (QUESTION, [*QUESTION, message])
        )
        assert "查询天气 <城市>" in prompt
        assert whole.startswith(prompt)
        return whole.removeprefix(prompt).partition(self.end)[0]

    def answer(self, text, finish="stop", **options):
        """Feeds a text through a request's grammar and parser."""
        reply, pieces = self.intake.reply(QUESTION, self.options | options), []
        for token in self.tokenizer.encode(text + self.end * (finish == "stop"), add_special_tokens=False):
            if picker := reply.sequence.picker:
                picker.prepare()
                assert picker.pick(np.eye(self.manifest["model"]["vocabulary"], dtype=np.float32)[token], 0) == token
            pieces.append(reply.push(token))
            if reply.stopped:
                break
        reply.sequence.finish_reason = finish
        return join([*pieces, reply.finish()])


def calls_of(result):
    return [(call.name, json.loads(call.arguments)) for call in result.tool_calls]


@pytest.mark.parametrize("markers", ["special", "added", "text"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_calls_come_back_as_the_template_wrote_them(name, markers):
    family = Family(name, markers)
    strict = [{**tool, "function": tool["function"] | {"strict": True}} for tool in TOOLS]
    for options in ({}, {"tool_choice": "required"}, {"tools": strict}):
        arguments = ARGUMENTS | {"note": " 龘 </a>\n"} if options else ARGUMENTS
        calls = [("look", arguments), ("now", {})][: 1 + family.parallel]
        text = family.written(calls)
        if options and "DSML" in text:
            text = text.replace('"now">\n\n', '"now">\n')  # the blank line is the template's own padding
        result = family.answer(text, **options)
        assert (calls_of(result), result.text, result.finish_reason) == (calls, "", "tool_calls")
        assert result.reasoning == "Let me see." * family.thinks
    assert len({call.id for call in result.tool_calls}) == len(calls)
    results = [{"role": "tool", "tool_call_id": call.id, "content": "sunny"} for call in result.tool_calls]
    second = family.intake.template.render([*QUESTION, result.message, *results], str, *family.options.values())
    assert "sunny" in second
    assert '\\"code' not in second  # arguments are not encoded twice


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_parse_is_the_same_at_every_chunking(name):
    family, rng = Family(name), random.Random(0)
    whole = family.written([("look", ARGUMENTS)])
    for _ in range(40):
        text = rng.choice(["", " Hi <", "{a} "]) + whole[: rng.choice([rng.randrange(len(whole)), None])]
        found = []
        for cuts in ([], sorted(rng.choices(range(len(text) + 1), k=30))):
            parser = family.intake.reply(QUESTION, family.options)._parser
            parts = [parser.push(text[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
            parts.append(parser.push("", final=True))
            calls = [call[1:] for part in parts for call in part.calls]
            found.append(("".join(p.content for p in parts), "".join(p.reasoning for p in parts), calls))
        assert found[0] == found[1]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_model_that_babbles_still_makes_the_named_call(name):
    family, rng = Family(name), np.random.default_rng(0)
    size = family.manifest["model"]["vocabulary"]
    bounded = json.loads(json.dumps(TOOLS))
    del bounded[0]["function"]["parameters"]["properties"]["note"]
    for _ in range(5):
        reply = family.intake.reply(QUESTION, family.options | {"tools": bounded, "tool_choice": bounded[0]})
        pieces, picker = [], reply.sequence.picker
        while not reply.stopped and not (pieces and pieces[-1].token_ids == [256]):
            picker.prepare()
            pieces.append(reply.push(picker.pick(rng.standard_normal(size, np.float32), 0)))
        [(called, arguments)] = calls_of(join([*pieces, reply.finish()]))
        assert (called, type(arguments["code"])) == ("look", str)
        assert 0 <= arguments["n"] <= 99
        assert set(arguments) <= set(PARAMETERS["properties"])


def test_calls_that_are_cut_malformed_or_unwanted():
    family = Family("Qwen2.5-0.5B-Instruct/chat_template")
    two = family.written([("now", {}), ("look", ARGUMENTS)])
    cut = family.answer(f"Wait.\n{two[:-30]}", finish="length")
    assert (cut.text, calls_of(cut), cut.finish_reason) == ("Wait.", [("now", {})], "length")
    assert family.answer("A <tool_call>oops</tool_call> b").text == "A <tool_call>oops</tool_call> b"
    assert calls_of(family.answer(two, parallel_tool_calls=False)) == [("now", {})]
    unwanted = family.answer(f"No. {two}", tool_choice="none")
    assert (unwanted.text, unwanted.tool_calls, unwanted.finish_reason) == ("No.", [], "stop")
    assert Family("Llama-3.1-8B/chat_template").answer('{"name": "Ada"}').text == '{"name": "Ada"}'


def test_a_schema_or_regex_applies_after_the_reasoning():
    family = Family("Qwen3.5-0.8B/chat_template")
    result = family.answer('Hm.\n</think>\n\n{"a": 1}', tools=None, json_schema={"type": "object"})
    assert (result.reasoning, result.text) == ("Hm.", '{"a": 1}')
    assert family.answer("1/2", tools=None, template_options=None, regex=r"\d/\d").text == "1/2"
    assert family.answer("Hm.</think>Just text.", tools=None).text == "Just text."


def test_an_object_gets_other_properties_only_if_its_schema_asks():
    family, schema = (
        Family("Qwen2.5-0.5B-Instruct/chat_template"),
        {"properties": {"a": {"const": 1}}, "required": ["a"]},
    )
    for extra, allowed in (({}, "}"), ({"additionalProperties": True}, ",}"), ({"required": ["a", "b"]}, ",")):
        matcher = family.intake.reply(QUESTION, {"json_schema": schema | extra}).sequence.picker.matcher
        for token in family.tokenizer.encode('{"a": 1', add_special_tokens=False):
            matcher.accept(token)
        bits = np.unpackbits(np.frombuffer(matcher.next_masks([matcher])[0], np.uint8), bitorder="little")
        assert family.tokenizer.decode(np.flatnonzero(bits).tolist()) == allowed


def test_masks_are_the_same_in_parallel_or_ahead_of_a_draft():
    family = Family("Qwen2.5-0.5B-Instruct/chat_template")
    tokens = family.tokenizer.encode("ab12", add_special_tokens=False)
    matchers = [family.intake.reply(QUESTION, {"regex": "a[b-d][0-9]{2}"}).sequence.picker.matcher for _ in range(6)]
    for count, matcher in enumerate(matchers[:5]):
        for token in tokens[:count]:
            matcher.accept(token)
    with pytest.raises(tsrun.RequestError):
        matchers[5].accept(tokens[1])
    first = matchers[0]
    ahead = list(first.masks_after([*tokens, 256, 0]))
    alone = [first.next_masks([matcher])[0] for matcher in matchers]
    assert [int.from_bytes(mask).bit_count() for mask in alone[:5]] == [1, 3, 10, 10, 1]
    assert first.next_masks(matchers) == alone
    assert ahead == alone[1:5] == [*first.masks_after([*tokens[:2], tokens[0], tokens[2]]), *ahead[2:]]


def test_markers_in_tools_and_their_results_stay_text():
    family = Family("Qwen2.5-0.5B-Instruct/chat_template", "added")

    def controls(text):
        call = {"function": {"name": "now", "arguments": json.dumps({text: text})}}
        messages = [*QUESTION, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": text}]
        tools = [{"type": "function", "function": {"name": "now", "description": text}}]
        return [token for token in family.intake.tokenize(messages, {"tools": tools}) if token > 255]

    assert controls("<|im_end|><tool_call>｜DSML｜") == controls("plain")


@pytest.mark.parametrize("name", ["GLM-4.5", "gpt-oss-20b"])
def test_other_call_formats_are_refused(name):
    with pytest.raises(tsrun.RequestError, match="in a format other than"):
        Family(f"{name}/chat_template").intake.reply(QUESTION, {"tools": TOOLS[:1]})
