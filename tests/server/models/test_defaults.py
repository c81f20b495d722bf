import pytest

from mlx_fill.configs.errors import UserError
from tests.server.api.support import CHAT, RESPONSES, asking, client_for, rendered, whole
from tests.support.cards import CHATML
from tests.support.serving import models_server
from tests.support.tiny import save_tiny

TEMPLATE = (
    "{{ 'mood:' ~ mood if mood }} {{ 'think:no' if enable_thinking is false else 'think:yes' }} " + CHATML
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"), template=TEMPLATE)


def test_request_gets_the_owners_sampling_and_limit_unless_it_has_its_own(folder):
    def reply(**fields):
        found = whole(http, RESPONSES, asking(RESPONSES, logit_bias={"5": 100}, **fields))
        return found["temperature"], found["top_p"], found["usage"]["output_tokens"]

    with (
        models_server(folder, temperature=0.3, top_p=0.5, max_tokens=2) as served,
        client_for(served) as http,
    ):
        assert reply() == (0.3, 0.5, 2)
        assert reply(temperature=0, top_p=1, max_output_tokens=4) == (0, 1, 4)


@pytest.mark.parametrize(
    "defaults",
    [
        {"reasoning_effort": "none", "chat_template_kwargs": '{"mood": "calm"}'},
        {"chat_template_kwargs": '{"mood": "calm", "enable_thinking": false}'},
    ],
)
def test_any_word_of_a_request_about_thinking_beats_any_of_the_owners(folder, defaults):
    with models_server(folder, **defaults) as served, client_for(served) as http:
        assert rendered(http, CHAT, asking(CHAT)).startswith("mood:calm think:no")
        for asked in ({"reasoning_effort": "high"}, {"chat_template_kwargs": {"enable_thinking": True}}):
            assert rendered(http, CHAT, asking(CHAT, **asked)).startswith("mood:calm think:yes")
        own = asking(CHAT, chat_template_kwargs={"mood": "wild"})
        assert rendered(http, CHAT, own).startswith("mood:wild think:no")


def test_variables_that_would_fail_every_request_fail_the_start(folder):
    with (
        pytest.raises(UserError, match="--chat-template-kwargs"),
        models_server(folder, chat_template_kwargs={"messages": []}),
    ):
        pass
