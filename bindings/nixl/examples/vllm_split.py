"""Has one vLLM server prefill and another decode, with the KV cache moved by Corelane, and checks the
text against that of one server alone.

python vllm_split.py MODEL [arguments for both servers]
"""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from typing import Any

PROMPT = (
    "A lighthouse keeper writes in the log each night. " * 12 + "Tonight's entry reads:"
)
START_SECONDS = 900
PLATFORM = "from vllm.platforms import current_platform as p; print(p.device_type)"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def ask(url: str, body: dict[str, Any] | None = None) -> str:
    data = body and json.dumps(body).encode()
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(url, data or None, headers)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=300) as answer:
        return str(answer.read().decode())


@contextlib.contextmanager
def server(role: str, device: str, model: str, arguments: list[str]) -> Iterator[str]:
    """Gives its URL, once it answers."""
    transfer = {
        "kv_connector": "NixlConnector",
        "kv_role": role,
        "kv_buffer_device": device,
        "kv_connector_extra_config": {"backends": ["CORELANE"]},
    }
    port = free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
    # In bfloat16 the text depends on how the prompt was split, whatever moves the cache.
    command += f"""--host 127.0.0.1 --port {port} --dtype float32 --enforce-eager
        --max-model-len 1024 --no-enable-prefix-caching --gpu-memory-utilization 0.1
        --kv-cache-memory-bytes {256 << 20}""".split()
    command += ["--kv-transfer-config", json.dumps(transfer), *arguments]
    settings = {
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
        "VLLM_NO_USAGE_STATS": "1",
    }
    process = subprocess.Popen(
        command, env=os.environ | settings, stdout=sys.stderr, start_new_session=True
    )
    try:
        url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + START_SECONDS
        while True:
            with contextlib.suppress(OSError):
                ask(f"{url}/health")
                break
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"the {role} server did not start; its log is above")
            time.sleep(1)
        yield url
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def complete(url: str, **fields: Any) -> Any:
    body = {"prompt": PROMPT, "temperature": 0, "max_tokens": 24} | fields
    return json.loads(ask(f"{url}/v1/completions", body))


def bytes_pulled(url: str) -> int:
    pattern = r"^vllm:nixl_bytes_transferred_sum\S* (\S+)$"
    sums = re.findall(pattern, ask(f"{url}/metrics"), re.MULTILINE)
    return int(sum(map(float, sums)))


def main(model: str, arguments: list[str]) -> None:
    output = subprocess.check_output([sys.executable, "-c", PLATFORM], text=True)
    device = output.split()[-1]
    with (
        server("kv_producer", device, model, arguments) as prefill,
        server("kv_consumer", device, model, arguments) as decode,
    ):
        alone = complete(prefill)["choices"][0]["text"]
        handover = {"do_remote_decode": True, "do_remote_prefill": False}
        first = complete(prefill, max_tokens=1, kv_transfer_params=handover)
        second = complete(decode, kv_transfer_params=first["kv_transfer_params"])
        split, pulled = second["choices"][0]["text"], bytes_pulled(decode)
    print(f"one server: {alone!r}\nsplit:      {split!r}")
    if not pulled:
        sys.exit("the decoder pulled no cache, and so computed it again")
    if split != alone:
        sys.exit("the texts differ")
    print(f"the same text, with {pulled:,} bytes of KV cache moved by Corelane")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(sys.argv[1], sys.argv[2:])
