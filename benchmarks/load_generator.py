"""How many streamed chunks a second one process of `bench serve` can time, and how well.

    python benchmarks/load_generator.py --streams 600 --step-ms 20

A server in another process sends one chunk to every stream each step, in a burst, as an engine does. It notes when
each request arrived and when it sent its first and last chunk, and the client's figures are held against those. Arrival
is the kernel's stamp: a request that comes during a burst waits in the socket, and that wait is the server's.
"""

import argparse
import asyncio
import json
import multiprocessing
import socket
import struct
import time
from statistics import median

import uvloop

from everyflop.bench.load.client import Job
from everyflop.bench.load.generator import Generator
from everyflop.bench.load.metrics import summarise
from everyflop.bench.load.shapes import Shape

SO_TIMESTAMPNS = 35  # Linux's. The socket module has no name for it.
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
CHOICE = {"index": 0, "text": " word", "logprobs": None, "finish_reason": None}
EVENT = {"id": "cmpl-" + "0" * 32, "object": "text_completion", "created": 1, "model": "model", "choices": [CHOICE]}


def chunk(data):
    event = f"data: {data}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(event), event)


async def serve(pipe, options):
    token, end = chunk(json.dumps(EVENT)), chunk("[DONE]") + b"0\r\n\r\n"
    streams, truth = {}, []

    loop, listener = asyncio.get_running_loop(), socket.create_server(("127.0.0.1", 0), backlog=4096)
    listener.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)

    def accept():
        connection = listener.accept()[0]
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        loop.add_reader(connection, read, connection)

    def read(connection):
        data, stamps, *_ = connection.recvmsg(1 << 16, 64)
        if not data:
            loop.remove_reader(connection)
        elif data.endswith(b"{}"):
            seconds, nanoseconds = struct.unpack("qq", stamps[0][2])
            connection.sendall(HEAD)
            streams[connection] = [seconds + nanoseconds / 1e9]

    loop.add_reader(listener, accept)
    pipe.send(listener.getsockname()[1])
    next_step = time.time()
    while len(truth) < options.streams * options.rounds:
        next_step += options.step_ms / 1000
        await asyncio.sleep(next_step - time.time())
        for connection, times in list(streams.items()):
            if time.time() - times[0] >= options.ttft_ms / 1000:
                times.append(time.time())
                connection.sendall(token if len(times) <= options.tokens else token + end)
                if len(times) > options.tokens:
                    truth.append((times[0], times[1], times[-1]))
                    del streams[connection]
    await asyncio.sleep(0.1)
    pipe.send(truth)


def run_server(pipe, options):
    uvloop.run(serve(pipe, options))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"streams": 600, "step-ms": 20, "ttft-ms": 300, "tokens": 256, "rounds": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--processes", type=int, default=1)
    options = parser.parse_args()
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=run_server, args=(theirs, options), daemon=True).start()
    count = options.streams * options.rounds
    job = Job(f"http://127.0.0.1:{ours.recv()}/v1/completions", [b"{}"] * count, concurrency=options.streams)
    generator = Generator()
    trial = generator.run(job, options.processes)
    generator.close()
    metrics, _ = summarise(trial, [Shape(1, options.tokens)] * count, {})
    truth = ours.recv()
    span = max(last for *_, last in truth) - min(received for received, *_ in truth)
    expected = {
        "output_throughput": count * options.tokens / span,
        "median_ttft_ms": 1000 * median(first - received for received, first, _ in truth),
        "median_tpot_ms": 1000 * median(last - first for _, first, last in truth) / (options.tokens - 1),
        "median_e2el_ms": 1000 * median(last - received for received, _, last in truth),
    }
    for key, value in expected.items():
        print(f"{key:18} client {metrics[key]:10,.2f}  server {value:10,.2f}  error {metrics[key] / value - 1:+.2%}")
    cost_us = 1e6 * trial.cpu_share * trial.processes / metrics["output_throughput"]
    print(f"{trial.cpu_share:.0%} of a core, {cost_us:.1f} us a chunk, {metrics['failed']} failed")
    print(f"lag: mean {metrics['client_mean_lag_ms']:.2f} ms, p99 {metrics['client_p99_lag_ms']:.2f} ms")


if __name__ == "__main__":
    main()
