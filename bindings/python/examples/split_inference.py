"""Split prefill and decode: one process runs a language model over a prompt, and another pulls the
KV cache page by page and generates from it, without ever seeing the prompt.

    python split_inference.py prefill          prints its address
    python split_inference.py decode ADDRESS   prints the answer
    python split_inference.py compare          runs both over shm and tcp, against one process
"""

import argparse
import json
import os
import subprocess
import sys
from typing import Any

import corelane
import torch
import transformers

PAGE_TOKENS = 4
POOL_PAGES = 256
PULLED = 1


def attach() -> corelane.Client:
    return corelane.attach(engine="embedded", timeout=600)


class Model:
    def __init__(self, name: str) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.network = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32
        )

    def encode(self, prompt: str) -> Any:
        if self.tokenizer.chat_template:
            chat = [{"role": "user", "content": prompt}]
            prompt = self.tokenizer.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=True
            )
        return self.tokenizer(prompt, return_tensors="pt").input_ids

    def step(self, tokens: Any, cache: Any) -> int:
        """Extends the cache by the tokens, and gives the likeliest next one."""
        return int(self.network(tokens, cache=cache).logits[0, -1].argmax())


def prefill(model: Model, prompt: str) -> None:
    tokens, cache = model.encode(prompt), transformers.DynamicCache()
    first_token = model.step(tokens, cache)

    # As in a serving engine, each layer has a pool for its keys and one for its values, and the
    # request's pages lie scattered over them.
    planes = [it[0] for layer in cache.layers for it in (layer.keys, layer.values)]
    heads, length, width = planes[0].shape
    if length > POOL_PAGES * PAGE_TOKENS:
        sys.exit(
            f"the prompt has {length} tokens, and a pool holds {POOL_PAGES * PAGE_TOKENS}"
        )
    table = torch.randperm(POOL_PAGES)[: -(-length // PAGE_TOKENS)]
    pools = [torch.zeros(POOL_PAGES, PAGE_TOKENS, heads, width) for _ in planes]
    position = torch.arange(length)
    for pool, plane in zip(pools, planes, strict=True):
        pool[table[position // PAGE_TOKENS], position % PAGE_TOKENS] = plane.transpose(
            0, 1
        )

    with attach() as client:
        regions = [client.register(pool, rights="r") for pool in pools]
        print(client.address, flush=True)
        decoder = client.recv().wait().peer
        offer = {
            "keys": [bytes(region.key).hex() for region in regions],
            "table": table.tolist(),
            "shape": planes[0].shape,
            "first_token": first_token,
        }
        client.send(decoder, json.dumps(offer).encode()).wait()
        client.recv(decoder, tag=PULLED).wait()


def decode(model: Model, address: str, most: int) -> tuple[list[int], str | None]:
    """Gives the generated tokens, and the transport that brought the cache."""
    with attach() as client:
        prefiller = client.peer(address)
        client.send(prefiller, b"").wait()
        offer = json.loads(client.recv(prefiller).wait().data)
        (heads, length, width), table = offer["shape"], offer["table"]
        keys = [corelane.Key(bytes.fromhex(key)) for key in offer["keys"]]
        pools = [torch.empty(len(table), PAGE_TOKENS, heads, width) for _ in keys]
        regions = [client.register(pool) for pool in pools]
        pages = corelane.page_list(range(len(table)), table, pools[0][0].nbytes)
        client.read(prefiller, regions, keys, pages, notify=(PULLED, b"")).wait()
        print(
            f"pulled {len(table)} pages from each of {len(keys)} pools", file=sys.stderr
        )

    planes = [pool.flatten(0, 1)[:length].transpose(0, 1)[None] for pool in pools]
    cache = transformers.DynamicCache()
    for layer in range(len(planes) // 2):
        cache.update(planes[2 * layer], planes[2 * layer + 1], layer)
    tokens = [offer["first_token"]]
    while len(tokens) < most and tokens[-1] != model.tokenizer.eos_token_id:
        tokens.append(model.step(torch.tensor([tokens[-1:]]), cache))
    return tokens, prefiller.transport


def compare(model: Model, arguments: argparse.Namespace) -> None:
    prompt = model.encode(arguments.prompt)
    alone = model.network.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        max_new_tokens=arguments.tokens,
    )
    expected = alone[0, prompt.shape[1] :].tolist()
    print(f"one process: {model.tokenizer.decode(expected)!r}")
    command = [
        sys.executable,
        __file__,
        "prefill",
        "--model",
        arguments.model,
        "--prompt",
        arguments.prompt,
    ]
    # For the embedded engines of this process and of its child.
    os.environ["CORELANE_NETWORK_LISTEN"] = "127.0.0.1:0"
    for wanted in ("shm", "tcp"):
        os.environ["CORELANE_SELECT_TRANSPORTS"] = wanted
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
            assert child.stdout
            tokens, transport = decode(
                model, child.stdout.readline().strip(), arguments.tokens
            )
        if (tokens, transport, child.returncode) != (expected, wanted, 0):
            sys.exit(
                f"{wanted} failed: {model.tokenizer.decode(tokens)!r} over {transport}"
            )
        print(f"split over {transport}: the same {len(tokens)} tokens")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("role", choices=["prefill", "decode", "compare"])
    parser.add_argument("address", nargs="?", default="")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--prompt", default="Why is the sky blue? Answer in two sentences."
    )
    parser.add_argument("--tokens", type=int, default=32, help="the most to generate")
    arguments = parser.parse_args()
    if arguments.role == "decode" and not arguments.address:
        parser.error("decode needs the address that prefill printed")
    torch.set_grad_enabled(False)
    model = Model(arguments.model)
    if arguments.role == "prefill":
        prefill(model, arguments.prompt)
    elif arguments.role == "decode":
        print(
            model.tokenizer.decode(
                decode(model, arguments.address, arguments.tokens)[0]
            )
        )
    else:
        compare(model, arguments)


if __name__ == "__main__":
    main()
