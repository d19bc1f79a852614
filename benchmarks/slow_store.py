"""MinIO on loopback, behind a proxy that makes it as slow as a bucket far away."""

import asyncio
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import requests

LATENCY_SECONDS = 0.03
NOT_MEASURED = "It needs `minio` on the PATH."


def has_minio() -> bool:
    return shutil.which("minio") is not None


@contextmanager
def slow_store(folder: Path, bytes_a_second: float = float("inf")) -> Iterator[SimpleNamespace]:
    """Its `endpoint` is the server's own, and `slowed` turns a URI of that into one through the proxy.

    The rate is each connection's.
    """
    from tests.support import free_port, wait_for

    direct, slow = (f"127.0.0.1:{free_port()}" for _ in range(2))
    keys = {"AWS_ACCESS_KEY_ID": "benchmark", "AWS_SECRET_ACCESS_KEY": "benchmark"}
    os.environ.update(keys, AWS_EC2_METADATA_DISABLED="true")
    settings = {"ROOT_USER": "benchmark", "ROOT_PASSWORD": "benchmark", "UPDATE": "off", "BROWSER": "off"}
    environment = os.environ | {f"MINIO_{name}": value for name, value in settings.items()}
    server = ["minio", "--certs-dir", folder / "certs", "server", "--quiet", "--address", direct, folder / "objects"]

    def is_ready() -> bool:
        with suppress(requests.ConnectionError):
            return requests.get(f"http://{slow}/minio/health/cluster", timeout=5).ok
        return False

    with ExitStack() as stack:
        for command in (server, [sys.executable, __file__, slow, direct, str(bytes_a_second)]):
            stack.callback(stack.enter_context(subprocess.Popen(command, env=environment, stdout=2)).kill)
        wait_for(is_ready, 60)
        yield SimpleNamespace(endpoint=direct, slowed=lambda uri: uri.replace(direct, slow))


async def _pass_on(source: asyncio.StreamReader, target: asyncio.StreamWriter, bytes_a_second: float) -> None:
    under_way = asyncio.Queue(64)

    async def receive() -> None:
        sent = 0.0
        with suppress(OSError):
            while content := await source.read(2**18):
                sent = max(sent, time.monotonic()) + len(content) / bytes_a_second
                await under_way.put((sent + LATENCY_SECONDS / 2, content))
        await under_way.put(None)

    receiving = asyncio.create_task(receive())
    with suppress(OSError):
        while arriving := await under_way.get():
            await asyncio.sleep(arriving[0] - time.monotonic())
            target.write(arriving[1])
            await target.drain()
    receiving.cancel()
    target.close()


async def _proxy(listen: str, server: str, bytes_a_second: str) -> None:
    async def connect(from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        try:
            from_server, to_server = await asyncio.open_connection(*server.split(":"), limit=2**20)
        except OSError:
            to_client.close()
            return
        rate = float(bytes_a_second)
        await asyncio.gather(_pass_on(from_client, to_server, rate), _pass_on(from_server, to_client, rate))

    await (await asyncio.start_server(connect, *listen.split(":"), limit=2**20)).serve_forever()


if __name__ == "__main__":
    asyncio.run(_proxy(*sys.argv[1:]))
