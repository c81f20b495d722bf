import logging

from prometheus_client.parser import text_string_to_metric_families

from tests.server.api.support import (
    CHAT,
    WEATHER,
    asking,
    call,
    client_for,
    eventually,
    order,
    refusal,
    whole,
)
from tests.support.serving import http_server


def test_metrics_status_and_log_agree_with_usage_and_hold_no_text(obedient, caplog):
    caplog.set_level(logging.INFO, "mlx_fill.requests")
    text = call(city="Secretville")
    with http_server(obedient) as served, client_for(served) as http:
        reply = whole(http, CHAT, asking(CHAT, text, tools=[WEATHER[CHAT]]))
        refusal(http, CHAT, asking(CHAT, stop={"Secretville": 1}))
        eventually(lambda: len(caplog.messages) == 2)
        metrics, status = http.get("/metrics").text, http.get("/status")
    samples = {
        (sample.name.removeprefix("mlx_fill_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(metrics)
        for sample in family.samples
    }
    usage = reply["usage"]
    assert samples["requests_total", CHAT, "ok"] == samples["requests_total", CHAT, "400"] == 1
    assert samples["prompt_tokens_total",] == usage["prompt_tokens"]
    assert samples["asserted_tokens_total",] == usage["fill"]["asserted"] > 0
    assert samples["overruled_tokens_total",] == usage["fill"]["overruled"] == 0
    assert samples["first_token_seconds_count",] == 1
    assert samples["budget_bytes",] > 0
    (row,) = [row for row in status.json()["recent"] if row["outcome"] == "ok"]
    assert row["output_tokens"] == samples["output_tokens_total",] == usage["completion_tokens"]
    (line,) = [message for message in caplog.messages if reply["id"] in message]
    assert all(f" {name}=" in line for name in ("first_token", "speed", "cached", "filled", "overruled"))
    assert not any(secret in caplog.text + metrics + status.text for secret in ("Secretville", order(text)))


def test_tokens_that_a_constraint_refused_are_counted(obedient):
    with http_server(obedient) as served, client_for(served) as http:
        overruled = whole(http, CHAT, asking(CHAT, "Maybe", guided_choice=["Yes", "No"]))["usage"]["fill"][
            "overruled"
        ]
        eventually(lambda: http.get("/status").json()["recent"])
        assert http.get("/status").json()["recent"][0]["overruled_tokens"] == overruled > 0
        assert f"mlx_fill_overruled_tokens_total {overruled}.0" in http.get("/metrics").text
