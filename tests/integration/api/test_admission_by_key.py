"""One key cannot take every admission slot from the others."""

import contextlib
import http.client

from support.processes import eventually, serving


def test_a_key_within_its_share_gets_in_at_the_limit(tiny_model, tmp_path):
    def hold_a_place(key):
        connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)
        stack.callback(connection.close)
        headers = {"Authorization": f"Bearer {key}", "Content-Length": "9", "Expect": "100-continue"}
        connection.request("POST", "/v1/completions", headers=headers)
        return int(connection.sock.recv(12)[-3:])

    (tmp_path / "keys").write_text("a\nb\nc\nd")
    with serving(tiny_model, "--api-keys", tmp_path / "keys", "--max-concurrent-requests=2") as server:
        with contextlib.ExitStack() as stack:
            assert list(map(hold_a_place, "aaabbcd")) == [100, 100, 429, 100, 429, 100, 429]
        body, key = {"prompt": "a", "n": 2, "max_tokens": 1}, {"Authorization": "Bearer d"}
        eventually(lambda: server.post("/v1/completions", json=body, headers=key).status_code == 200)
