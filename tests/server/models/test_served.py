from tests.server.api.support import DIALECTS, asking, client_for, refusal, whole
from tests.support.serving import models_server
from tests.support.tiny import save_tiny


def test_model_without_a_template_serves_completions_alone(tmp_path, caplog):
    with models_server(save_tiny(tmp_path, template=None)) as served, client_for(served) as http:
        [warning] = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
        assert "only /v1/completions" in warning
        completion = whole(http, "/v1/completions", {"prompt": "import", "max_tokens": 3, "temperature": 0})
        assert completion["usage"]["completion_tokens"] == 3
        for path in DIALECTS:
            assert "--chat-template" in refusal(http, path, asking(path))["message"]
