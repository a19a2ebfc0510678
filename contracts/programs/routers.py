"""What each engine's router makes of its command. It is built, and never started."""

from importlib import import_module

import pretend


def answer(question):
    words = question["words"]
    package, flags = ("vllm_router", words[1:]) if words[0] == "vllm-router" else ("sglang_router", words[3:])
    arguments = import_module(f"{package}.launch_router").parse_router_args(flags)
    arguments._validate_router_args()
    found = {
        "port": arguments.port,
        "threshold": arguments.cache_threshold,
        "policy": arguments.prefill_policy or arguments.policy,
        "tells_ranks_apart": getattr(arguments, "dp_aware", False)
        or getattr(arguments, "intra_node_data_parallel_size", 1) > 1,
        "prefillers": [url for url, _ in arguments.prefill_urls],
        "bootstrap_ports": [port for _, port in arguments.prefill_urls],
        "replicas": arguments.decode_urls or arguments.worker_urls,
    }
    import_module(f"{package}.router").Router.from_args(arguments)
    return found


def prepare(gpu):
    return answer


if __name__ == "__main__":
    pretend.serve_questions(prepare)
