"""Sends a language model's weights to three workers, which start with random ones."""

import multiprocessing

from corelane import attach, tensors
from transformers import AutoConfig, AutoModelForCausalLM, pipeline

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def work() -> None:
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL)).eval()
    with attach(timeout=600) as client:
        tensors.pull(client, "trainer", "policy", into=model.state_dict()).wait()
    print(pipeline("text-generation", model, tokenizer=MODEL)("1, 2,", max_length=12))


if __name__ == "__main__":
    for _ in range(3):
        multiprocessing.Process(target=work).start()
    weights = AutoModelForCausalLM.from_pretrained(MODEL).state_dict()
    tensors.publish(attach("trainer", timeout=600), "policy", weights).retire(3).wait()
