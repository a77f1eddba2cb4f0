"""/metrics against what clients saw, and the chart's alert rules under promtool."""

import re
import subprocess
from pathlib import Path

import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

from support.processes import eventually, serving
from support.requirements import prometheus

ROOT = Path(__file__).parents[3]


def scraped(server):
    families = text_string_to_metric_families(server.get("/metrics").text)
    return {(s.name, *sorted(s.labels.values())): s.value for family in families for s in family.samples}


def test_the_counts_are_those_that_clients_saw(tiny_model):
    def post(**body):
        return server.post(
            "/v1/completions", json={"prompt": [1] * 40, "max_tokens": 6, "ignore_eos": True} | body
        )

    with serving(tiny_model, "--shards=2", "--max-guesses=0", "--cache-tokens=4096") as server:
        usages = [post().json()["usage"] for _ in range(3)]
        assert (post(prompt="").status_code, post(n=0).status_code) == (400, 400)
        eventually(lambda: scraped(server)["tgi_request_count",] == 4)
        seen, shards = scraped(server), server.cluster()["shards"]
        expected = {
            ("layerline_requests_total", "finished"): 3,
            ("layerline_requests_total", "failed"): 1,
            ("layerline_errors_total", "400", "InvalidRequest"): 2,
            ("layerline_prompt_tokens_sum",): 120,
            ("layerline_answer_tokens_sum",): 18,
            ("layerline_cached_tokens_total",): sum(
                u["prompt_tokens_details"]["cached_tokens"] for u in usages
            ),
            ("layerline_time_to_first_token_seconds_count",): 3,
            ("layerline_time_between_tokens_seconds_count",): 15,
            ("layerline_queue_seconds_count",): 3,
            ("layerline_serving",): 1,
            ("layerline_kv_used_ratio",): 0,
            ("layerline_cache_pool_size", "full"): 256,
            ("tgi_request_success",): 3,
            ("tgi_request_failure", "validation"): 2,
            ("tgi_request_generated_tokens_sum",): 18,
            ("vllm:cache_config_info", "16", "256"): 1,
        }
        assert {key: seen[key] for key in expected} == expected
        for shard in filter(lambda shard: shard["layers"], shards):
            name = shard["name"]
            assert seen["layerline_shard_layers", name] == shard["layers"]["end"] - shard["layers"]["start"]
            assert seen["layerline_shard_steps_total", name] >= 18
            assert (
                0 < seen["layerline_shard_busy_seconds_total", name] < seen["layerline_request_seconds_sum",]
            )

        # With the shards frozen, one request holds pages and the other waits for them.
        frozen = [p for p in psutil.Process(server.process.pid).children() if p.net_connections("tcp")]
        for process in frozen:
            process.suspend()
        try:
            with server.streaming("/v1/completions", {"prompt": [[2] * 3000, [3] * 3000]}):
                eventually(lambda: scraped(server)["vllm:num_requests_waiting",] == 1)
                seen = scraped(server)
                assert (seen["vllm:num_requests_running",], seen["tgi_queue_size",]) == (1, 1)
                assert seen["vllm:kv_cache_usage_perc",] == 188 / 256
        finally:
            for process in frozen:
                process.kill()
        eventually(lambda: scraped(server)["layerline_recoveries_total",] >= 1)
        eventually(lambda: scraped(server)["layerline_requests_total", "abandoned"] == 1)

        text = server.get("/metrics").text
    own = "".join(line for line in text.splitlines(True) if not re.search("vllm:|tgi_", line))
    subprocess.run([prometheus("promtool"), "check", "metrics"], input=own, text=True, check=True)
    manual = (ROOT / "docs/monitoring.md").read_text()
    names = re.findall(r"^# TYPE ((?:layerline|tgi|vllm)\S+)", text, re.MULTILINE)
    assert [name for name in names if f"`{name.removeprefix('layerline_')}`" not in manual] == []


def test_each_alert_fires_when_it_should_and_only_then():
    cases = Path(__file__).with_name("alert_cases.yaml")
    subprocess.run([prometheus("promtool"), "test", "rules", cases], check=True)
    (group,) = yaml.safe_load((ROOT / "charts/layerline/files/alerts.yaml").read_text())["groups"]
    assert [rule["alert"] for rule in group["rules"] if rule["alert"] not in cases.read_text()] == []
