"""Where a running router sends prompts. Its workers are stand-ins on loopback, which answer nothing until the end."""

import asyncio
import json
import socket
import subprocess
import sys
from pathlib import Path

from aiohttp import ClientSession, TCPConnector, web

HOST = "127.0.0.1"
START_UP_S = 10


def free_port():
    with socket.create_server((HOST, 0)) as server:
        return server.getsockname()[1]


async def start_worker(number, received, may_answer):
    async def handle(request):
        if request.path.endswith("/render"):  # vLLM's router has its workers tokenize
            return web.json_response({"token_ids": list((await request.json())["messages"][0]["content"].encode())})
        if request.path.endswith("/completions"):
            received.put_nowait(number)
            await may_answer.wait()
        return web.json_response({"data": [{"id": "m"}], "model_path": "m", "served_model_name": "m"})

    application = web.Application()
    application.router.add_route("*", "/{path:.*}", handle)
    runner = web.AppRunner(application)
    await runner.setup()
    await web.TCPSite(runner, HOST, port := free_port()).start()
    return f"http://{HOST}:{port}"


async def routed(question):
    received, may_answer, port = asyncio.Queue(), asyncio.Event(), free_port()
    urls = [await start_worker(number, received, may_answer) for number in range(question["workers"])]
    flags = f"--host {HOST} --port {port} --prometheus-host {HOST} --prometheus-port {free_port()} --policy cache_aware"
    command = [sys.executable, "-m", f"{question['package']}.launch_router", *flags.split(), "--worker-urls", *urls]
    router = subprocess.Popen(command)
    try:
        await asyncio.sleep(START_UP_S)
        async with ClientSession(connector=TCPConnector(limit=0)) as session:
            sent, workers = [], []
            for prompt in question["prompts"]:
                body = {"model": "m", "messages": [{"role": "user", "content": prompt}]}
                sent.append(asyncio.ensure_future(session.post(f"http://{HOST}:{port}/v1/chat/completions", json=body)))
                workers.append(await asyncio.wait_for(received.get(), START_UP_S))
            may_answer.set()
            await asyncio.gather(*sent)
        return workers
    finally:
        router.kill()


if __name__ == "__main__":
    questions = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps([asyncio.run(routed(each)) for each in questions]))
