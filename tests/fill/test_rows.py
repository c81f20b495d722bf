"""The numbered rules that keep strict rows right (see docs/fill.md), each through the real engine."""

import re

import pytest

from mlx_fill.fill.filler import Fill, Plan
from mlx_fill.parsers.tools import ToolCall
from mlx_fill.server.values.generation import Sampling
from tests.parsers.support import FORMATS
from tests.support.cards import format_card, make_card, own_template, qwen_tokenizer, shared_text
from tests.support.serving import generate, scripted_backend
from tests.support.talk import ask, asserted, filled_text, picture, tool

WEATHER = tool("get_weather", city="string")
CLOSED = tool("get_weather", closed=True, city="string")
READ = tool("read_file", closed=True, path="string")


def call(name="get_weather", card=None, **arguments):
    return (card or make_card()).template.oracle().reply([ToolCall("", name, arguments)])


def strict(reply, tools, card=None, **request):
    """Runs the reply with strict fill, and checks that it has the same ids as without."""
    card, conversation, replies, runs = card or make_card(), ask("Go.", tools=tools, **request), {}, []
    for fill in ("off", "strict"):
        with scripted_backend(replies, card, fill=fill) as backend:
            replies[backend.render(conversation)[0]] = reply
            runs.append(generate(backend, conversation))
    off, filled = runs
    assert filled.ids == off.ids
    assert (filled.message, filled.finish.reason) == (off.message, off.finish.reason)
    assert (
        filled.tally.asserted == 0 or filled.passes < off.passes or "sampling" in request or "stop" in request
    )
    return filled


@pytest.mark.parametrize("template", ["own", "qwen-3.5"])
def test_rule_1_ids_come_from_a_real_rendering(template):
    source = own_template("qwen_xml") if template == "own" else shared_text("templates/qwen-3.5.jinja")
    card = make_card(source, tokenizer=qwen_tokenizer())
    filled = strict(call(card=card, city="\nParis"), [CLOSED, READ], card)
    assert b"=get" in [token.piece for token in filled.tokens]
    assert "=get{_weather>\n<parameter=city}" in picture(filled.tokens)


@pytest.mark.parametrize("path", ["/etc/hosts", "./a", "", "$HOME", "plain"])
def test_rule_1_a_row_leaves_out_a_quote_that_could_merge_with_the_value(path):
    assert filled_text(strict(call("read_file", path=path), [READ]).tokens).startswith(
        '\n{"name": "read_file"'
    )


def test_rule_2_the_model_decides_whether_to_call():
    card = make_card(own_template("qwen_xml"), ("<think>", "</think>", "<tool_call>", "</tool_call>"))
    assert not strict("<think>\nNo need.\n</think>\n\n<b>Sunny</b>.", [CLOSED], card).tally.asserted
    one_call = strict(call(card=card, city="Oslo"), [CLOSED], card)
    assert len(one_call.message.calls) == 1


def test_rule_2_a_second_call_is_the_models_choice():
    reply = make_card().template.oracle().reply([ToolCall("", "get_weather", {"city": c}) for c in "AB"])
    assert len(strict(reply, [CLOSED]).message.calls) == 2


def test_rule_3_every_trigger_has_a_letter_and_no_leading_whitespace():
    for card in (make_card(), format_card("qwen_xml")):
        vocabulary = card.vocabulary()
        rows = Plan(card.template.oracle(), vocabulary, [CLOSED, READ]).rows
        found = [*rows.opening.legal.rows(), *rows.within("read_file", ("path",)).legal.rows()]
        assert {row.kind for row in found} >= {"scaffold", "name", "close"}
        for row in found:
            assert any(map(str.isalpha, vocabulary.decode(row.trigger)))
            assert not vocabulary.decode(row.trigger[:1]).isspace()


def test_rule_3_a_longer_tag_is_not_taken_for_the_closing_one():
    card, path = format_card("qwen_xml"), "a\n</parameterization>\nb"
    assert (
        "parameterization"
        in strict(call("read_file", card, path=path), [READ], card).message.calls[0].arguments
    )


@pytest.mark.parametrize(
    "reply",
    [
        "<think>\nI could write\n<tool_call>\nand so on.\n</think>\nHello.",
        "Like this:\n```\n<tool_call>\nanything\n```",
        'It writes "<tool_call> and more".',
        "> <tool_call>\n> quoted",
    ],
)
def test_rule_4_no_row_fires_in_reasoning_or_a_quotation(reply):
    assert not strict(reply, [CLOSED]).tally.asserted


def test_rule_4_no_row_fires_inside_a_string_value():
    filled = strict(call(city="<tool_call> x </tool y"), [CLOSED])
    assert '"<tool_call> x </tool y"' in picture(filled.tokens)


def test_rule_4_no_row_fires_after_a_malformed_call():
    broken = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "A" ]]] oops\n'
    filled = strict(broken + "<tool_call>\nnot a call", [WEATHER])
    assert picture(filled.tokens).endswith("oops\n<tool_call>\nnot a call")


@pytest.mark.parametrize(
    ("declared", "fixed"),
    [
        (CLOSED, True),
        (WEATHER, False),
        (tool("get_weather", closed=True, optional=["city"], city="string"), False),
        (tool("get_weather", closed=True, optional=["unit"], city="string", unit="string"), False),
        (type(CLOSED)("get_weather", "", {**CLOSED.parameters, "patternProperties": {"^x": {}}}), False),
    ],
)
def test_rule_5_a_first_key_is_fixed_only_if_nothing_else_is_legal(declared, fixed):
    assert ('{"city' in filled_text(strict(call(city="Oslo"), [declared, READ]).tokens)) == fixed


@pytest.mark.parametrize("format_name", ["hermes", "qwen_xml"])
@pytest.mark.parametrize(
    "arguments", [{}, {"unit": "C"}, {"unit": "C", "city": "Oslo"}, {"city": "Oslo", "unit": "C"}]
)
def test_rule_5_optional_keys_stay_possible_in_any_order(format_name, arguments):
    card = format_card(format_name)
    declared = tool("get_weather", closed=True, optional=["city", "unit"], city="string", unit="string")
    assert strict(call(card=card, **arguments), [declared, READ], card).tally.asserted


@pytest.mark.parametrize("value", [7, "seven", None, [7]])
def test_rule_6_a_values_type_is_the_models_unless_the_schema_fixes_it(value):
    declared = tool("get_weather", closed=True, day={"description": "Anything."})
    assert '"day' in filled_text(strict(call(day=value), [declared]).tokens)


@pytest.mark.parametrize("format_name", ["kimi_k2", "cohere_cmd3", "cohere_cmd5", "kimi_k3"])
def test_rule_7_ids_and_counters_are_not_structure(format_name):
    card = format_card(format_name)
    reply = call(card=card, city="Oslo").replace("0", "7").replace('"1"', '"7"')
    assert strict(reply, [CLOSED], card).tally.asserted


def test_rule_8_every_tool_is_probed():
    tools = [tool(f"get_item_{number}", closed=True, key="string") for number in range(127)]
    filled = strict(call("zap", key="x"), [*tools, tool("zap", closed=True, key="string")])
    assert filled.message.calls[0].name == "zap"
    assert strict(call("get_item_12", key="x"), tools).message.calls[0].name == "get_item_12"


def test_rule_9_rows_survive_a_prompt_whose_last_token_would_merge_with_the_reply():
    source = own_template("qwen_xml").replace("{%- if message.reasoning_content %}", "{%- if true %}")
    source = source.replace("~ message.reasoning_content ~", '~ (message.reasoning_content or "") ~')
    card = make_card(
        source.rstrip().removesuffix("{% endif %}") + "<think>\n{% endif %}", tokenizer=qwen_tokenizer()
    )
    reply = call(card=card, city="Oslo")
    assert reply.startswith("\n</think>")
    assert "get_weather" in filled_text(strict(reply, [CLOSED], card).tokens)


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (None, "raises"),
        ("Hello.", "does not write the name"),
        ("{name} " + "markup " * 200 + "{arguments}", "tokens of unbroken markup"),
    ],
)
def test_rule_10_a_template_that_cannot_be_used_gives_no_rows_and_a_reason(reply, reason):
    class Oracle:
        def reply(self, calls=(), content="", reasoning=""):
            return reply and (
                reply.format(name=calls[0].name, arguments=calls[0].arguments) if calls else content
            )

    plan = Plan(Oracle(), make_card().vocabulary(), [CLOSED])
    assert plan.rows is None
    assert reason in plan.missing


def test_rule_11_a_run_stops_at_the_token_limit():
    filled = strict(call(city="Oslo"), [CLOSED], max_tokens=9)
    assert (filled.tally.completion_tokens, filled.finish.reason) == (9, "length")
    assert filled.tally.asserted


def test_rule_11_a_run_stops_at_a_stop_string():
    assert strict(call(city="Oslo"), [CLOSED], stop=['"name"']).finish.stop == '"name"'


def test_rule_11_a_run_has_true_logprobs_and_counts_towards_penalties():
    sampling = Sampling(frequency_penalty=0.5, top_logprobs=2)
    filled = strict(call(city="Oslo"), [CLOSED], sampling=sampling)
    assert filled.tally.asserted > 5
    assert all(token.top[0].piece == token.piece and -1e-3 < token.logprob <= 0 for token in filled.tokens)


def test_rule_11_a_run_stops_short_of_a_banned_token():
    [banned] = make_card().vocabulary().encode("arguments")
    filled = strict(call(city="Oslo"), [CLOSED], sampling=Sampling(logit_bias={banned: -100}))
    assert filled.tally.asserted and banned not in filled.ids


def test_a_turns_closing_markup_is_asserted_but_not_past_where_a_call_could_follow():
    card = format_card("kimi_k3")
    reply = card.template.oracle().reply(content="Hi.")
    assert "Hi.<|close|>response[<|sep|>]<|close|>[message<|sep|>]" in picture(
        strict(reply, [CLOSED], card).tokens
    )


def test_a_plan_is_compiled_once_for_each_mode_and_set_of_tools():
    card = make_card()
    fill = Fill(card.vocabulary(), "strict")
    first, again, other = (fill.plan(key, card.template.oracle, [CLOSED]) for key in "aab")
    assert first is again is not other


@pytest.mark.parametrize("name", FORMATS)
def test_only_markup_is_asserted(name):
    card = format_card(name)
    filled = strict(call(card=card, city="Oslo"), [CLOSED], card)
    assert not {"get", "weather", "city"} & set(re.findall("[a-z]+", asserted(filled.tokens)))
    assert len(filled_text(filled.tokens)) > len(asserted(filled.tokens))


def test_no_row_fires_after_another_spelling_of_the_opener():
    header = "<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>"
    filled = strict(header + '{"city":"Oslo"}<|call|>', [CLOSED], format_card("harmony"))
    assert filled.message.calls and not filled.tally.asserted
