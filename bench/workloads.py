"""PyTorch steps for the benchmarks of recording. Each returns once the GPU has finished it."""

from collections.abc import Callable

import torch
from torch import nn

Step = Callable[[], None]


def training(
    width: int,
    layers: int,
    sequences: int,
    tokens: int,
    is_compiled: bool = False,
    wrap: Callable[[nn.Module], object] = lambda _: None,
) -> Step:
    layer = nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True, device="cuda", dtype=torch.bfloat16)
    model = nn.TransformerEncoder(layer, layers)
    if is_compiled:
        layer.compile()
        model.layers = nn.ModuleList([layer] * layers)
    for module in *model.layers, model:
        wrap(module)
    # A model that learns its one batch soon has moments near zero, which some kernels take twice as long over.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0)
    batch = torch.randn(sequences, tokens, width, device="cuda", dtype=torch.bfloat16)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        torch.cuda.synchronize()

    return step


def launch_bound(is_compiled: bool = False) -> Step:
    return training(width=256, layers=6, sequences=8, tokens=64, is_compiled=is_compiled)


def compiled_launch_bound() -> Step:
    step = launch_bound(is_compiled=True)
    step()
    return step


def sharded() -> Step:
    """Launch-bound training under FSDP, whose one rank copies each parameter and orders several streams."""
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    return training(width=1024, layers=6, sequences=8, tokens=64, wrap=fully_shard)


def classifying() -> Step:
    """One image through a small vision transformer, by `timm`."""
    import timm

    model, image = (
        timm.create_model("vit_small_patch16_224").cuda().half().eval(),
        torch.randn(1, 3, 224, 224).cuda().half(),
    )

    def step() -> None:
        with torch.no_grad():
            model(image)
        torch.cuda.synchronize()

    return step


def gpu_bound() -> Step:
    return training(width=2048, layers=4, sequences=16, tokens=1024)


def decoding() -> Step:
    """One token of each of 8 sequences through 1.2 billion parameters, replayed from a graph."""
    layer = nn.TransformerEncoderLayer(2048, 16, 8192, batch_first=True, device="cuda", dtype=torch.bfloat16)
    model = nn.TransformerEncoder(layer, 24).eval()
    tokens = torch.randn(8, 1, 2048, device="cuda", dtype=torch.bfloat16)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(tokens)
        with torch.cuda.graph(graph):
            model(tokens)

    def step(weights: nn.Module = model, inputs: torch.Tensor = tokens) -> None:
        # The defaults keep alive what the graph reads.
        graph.replay()
        torch.cuda.synchronize()

    return step


def generating(**options: object) -> Step:
    """Eight tokens from a Llama of four layers, by `transformers`."""
    import transformers

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 4}
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=4, **sizes)).bfloat16().eval()
        prompt = torch.ones(4, 64, dtype=torch.long)

    def step() -> None:
        model.generate(prompt, max_new_tokens=8, min_new_tokens=8, do_sample=False, pad_token_id=0, **options)
        torch.cuda.synchronize()

    return step


def compiled_generating() -> Step:
    """With a static cache, `transformers` compiles the decoding and replays it from a graph."""
    return generating(cache_implementation="static")
