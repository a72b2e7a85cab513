"""Models that are built from configs, in each framework. The first argument picks one."""

import sys


def llama(layers=3):
    import torch
    import transformers

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 4}
    torch.manual_seed(0)
    with torch.device("cuda"):
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=layers, **sizes)).bfloat16()


def generate(**options):
    """With the 22 layers of TinyLlama, beside which choosing a token takes little."""
    import torch

    model = llama(22).eval()
    for _ in range(4):
        prompt = torch.ones(4, 256, dtype=torch.long, device="cuda")
        tokens = model.generate(prompt, max_new_tokens=16, min_new_tokens=16, do_sample=False, **options)
    print(tokens.shape[1])


def generate_compiled():
    """With a static cache, transformers compiles the decoding and replays it from a graph."""
    generate(cache_implementation="static")


def generate_late():
    """Recording starts once CUPTI has left again after the capture."""
    import time

    import cuflow
    import torch

    model, prompt = llama().eval(), torch.ones(4, 256, dtype=torch.long, device="cuda")
    for turn in range(40):
        model.generate(prompt, max_new_tokens=16, min_new_tokens=16, do_sample=False, cache_implementation="static")
        time.sleep(0.1)
        if turn == 20:
            cuflow.start()


def train(model, batch, loss):
    import torch

    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    for _ in range(12):
        loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.cuda.synchronize()


def train_compiled():
    import torch

    batch = torch.ones(4, 1024, dtype=torch.long, device="cuda")
    train(torch.compile(llama()), batch, lambda model, batch: model(batch, labels=batch).loss)


def each_briefly():
    """tests/fixtures/llama.cuflow.zst is this, under `--pytorch=ops --paused`."""
    import cuflow
    import torch

    model, batch = llama(2), torch.ones(4, 256, dtype=torch.long, device="cuda")
    compiled, options = torch.compile(llama(2)), {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    parts = {
        "eager": lambda: model.generate(batch, **options),
        "replayed": lambda: model.generate(batch, cache_implementation="static", **options),
        "training": lambda: compiled(batch, labels=batch).loss.backward(),
    }
    for turn in range(4):
        if turn == 3:
            cuflow.start()
        for name, part in parts.items():
            with cuflow.phase(name):
                part()
                torch.cuda.synchronize()


def convolutions():
    import timm
    import torch

    batch = torch.ones(128, 3, 224, 224, device="cuda")
    train(timm.create_model("resnet18").cuda(), batch, lambda model, batch: model(batch).square().mean())


def jax_training():
    import jax
    import jax.numpy as jnp

    def loss(layers, state):
        for number, (mix, up, down) in enumerate(layers):
            with jax.named_scope(f"layer{number}"):
                with jax.named_scope("attention"):
                    state += jax.nn.softmax(state @ mix @ state.mT) @ state
                with jax.named_scope("mlp"):
                    state += jax.nn.gelu(state @ up) @ down
        with jax.named_scope("loss"):
            return jnp.square(state).mean()

    @jax.jit
    def train_step(layers, batch):
        gradients = jax.grad(loss)(layers, batch)
        with jax.named_scope("update"):
            return jax.tree.map(lambda weight, gradient: weight - 1e-3 * gradient, layers, gradients)

    layers = [[jnp.full(shape, 1e-3, "bfloat16") for shape in [(512, 512), (512, 2048), (2048, 512)]] for _ in range(2)]
    batch = jnp.ones((32, 512, 512), "bfloat16")
    for _ in range(30):
        layers = jax.block_until_ready(train_step(layers, batch))


def cupy_arrays():
    import cupy

    values = cupy.ones((512, 512), "float32")
    for _ in range(20):
        values = cupy.fft.fft2(values @ values / 512).real / values.size
    print(values.sum().get() > 0)


globals()[sys.argv[1]]()
