import pytest
from jinja2 import Environment

from mlx_fill.server.prompt.template import jinja
from mlx_fill.server.prompt.template.idle_loops import break_idle_loops
from tests.support.cards import shared_text

START = "{% set seen = namespace(done=false) %}"
STEP = "{{ item.n }}{% set seen.done = item.n == 2 %}"
ITEMS = [{"n": n, "done": n == 1} for n in range(5)]


def loop(body, after=""):
    return START + "{% for item in items %}" + body + after + "{% endfor %}."


def rendered(source):
    """Whether the tree was changed, its text, and how many items it took."""
    environment, items = Environment(), iter(ITEMS)
    changed = break_idle_loops(tree := environment.parse(source))
    text = environment.from_string(tree).render(items=items)
    assert text == environment.from_string(source).render(items=ITEMS)
    return changed, text, len(ITEMS) - len(list(items))


@pytest.mark.parametrize(
    "body",
    [
        "{% if not seen.done %}" + STEP + "{% endif %}",
        "{% if seen.done %}{% else %}" + STEP + "{% endif %}",
        "{% if seen.done %}{% elif item.n >= 0 %}" + STEP + "{% endif %}",
    ],
)
def test_a_loop_stops_at_its_first_idle_turn(body):
    assert rendered(loop(body)) == (True, "012.", 4)


@pytest.mark.parametrize(
    "source",
    [
        loop("{% if not item.done %}" + STEP + "{% endif %}"),
        loop("{% if not loop.first %}" + STEP + "{% endif %}"),
        loop("{% if not seen.done or item.n == 4 %}" + STEP + "{% endif %}"),
        loop("{% if not seen.done %}" + STEP + "{% elif item.n == 4 %}last{% endif %}"),
        loop("{% if not seen.done %}" + STEP + "{% else %}-{% endif %}"),
        loop("{% if not seen.done %}" + STEP + "{% endif %}", ","),
        loop("{% if seen.done %}never{% endif %}", "{% else %}no items"),
    ],
)
def test_a_loop_that_may_have_more_to_do_is_left_alone(source):
    changed, _, taken = rendered(source)
    assert (changed, taken) == (False, len(ITEMS))


def test_gemma_4s_template_renders_the_same_with_its_loops_stopped(monkeypatch):
    source = shared_text("templates/gemma-4.jinja")
    calls = [{"id": key, "function": {"name": "look", "arguments": {"term": key}}} for key in "ab"]
    results = [{"role": "tool", "tool_call_id": key, "content": key} for key in "ab"]
    ask, answer = ({"role": role, "content": "Words."} for role in ("user", "assistant"))
    messages = [ask, *[{"role": "assistant", "tool_calls": calls}, *results] * 2, answer, answer] * 2
    assert break_idle_loops(jinja._compile_jinja_template(source).environment.parse(source))
    stopped = jinja.run_template(source, messages, {})
    monkeypatch.setattr(jinja, "break_idle_loops", lambda _: False)
    assert jinja.run_template(source + "{#- Compiled anew. #}", messages, {}) == stopped
