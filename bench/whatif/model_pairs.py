"""Programs of transformers, torch.compile and Triton before and after a change. predictions.py says what each is."""

import contextlib
import functools
import itertools
import json
import sys
from collections.abc import Callable
from typing import Any

import cuflow
import torch
import transformers
import triton
import triton.language as tl
from torch_pairs import captured, finish, on_gpu, optimizing, trainer, vision_model
from turns import Step, host_work, take_turns


def made(model: Any, config: Any) -> Any:
    with torch.device("cuda"):
        return model(config).bfloat16()


def tokens(*shape: int) -> Any:
    return torch.randint(1000, shape, device="cuda")


def bert_metrics(after: bool) -> Step:
    model = made(transformers.BertForMaskedLM, transformers.BertConfig(num_hidden_layers=6))
    optimizer, batch = torch.optim.AdamW(model.parameters(), 0, fused=True), tokens(48, 512)

    def step() -> object:
        host_work(3)
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        with cuflow.phase("log"):
            return loss if after else loss.item()

    return step


def gpt_clipping(after: bool) -> Step:
    model = made(transformers.GPT2LMHeadModel, transformers.GPT2Config(n_layer=6))
    optimizer, batch = torch.optim.AdamW(model.parameters(), 0, fused=True), tokens(2, 256)

    def step() -> object:
        loss = model(batch, labels=batch).loss
        loss.backward()
        if not after:
            with cuflow.phase("clip"):
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=False)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def whisper_graph(after: bool) -> Step:
    encoder = made(transformers.WhisperModel, transformers.WhisperConfig(encoder_layers=12)).encoder.eval()
    encode, sound = torch.no_grad()(encoder), on_gpu(2, 80, 3000)
    forward = captured(lambda: encode(sound)) if after else lambda: encode(sound)
    return lambda: (forward(), torch.cuda.synchronize())


def compiled_graph(after: bool) -> Step:
    model, images = vision_model("resnet18").eval().requires_grad_(False), on_gpu(16, 3, 224, 224)
    compiled = torch.compile(model, mode="reduce-overhead" if after else "default")
    return lambda: (compiled(images), torch.cuda.synchronize())


def efficientnet_graph(after: bool) -> Step:
    model, image = vision_model("efficientnet_b0").eval().requires_grad_(False), on_gpu(1, 3, 224, 224)
    forward = captured(lambda: model(image)) if after else lambda: model(image)
    return lambda: (forward(), torch.cuda.synchronize())


def vit_training() -> Step:
    model, images = vision_model("vit_small_patch16_224"), on_gpu(2, 3, 224, 224)
    optimizer = torch.optim.SGD(model.parameters(), 0, momentum=0.9, foreach=False)
    train = optimizing(optimizer, lambda batch: model(batch).square().mean())
    return lambda: train(images)


def training_graph(after: bool) -> Step:
    train = captured(vit_training()) if after else vit_training()
    return lambda: (train(), torch.cuda.synchronize())


def adam_graph(model: Any, loss_of: Callable[[], Any], after: bool, **options: bool) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), 0, capturable=True, **options)
    train = optimizing(optimizer, lambda _: loss_of())
    step = captured(lambda: train(None)) if after else lambda: train(None)
    return lambda: (step(), torch.cuda.synchronize())


def vision_graph(name: str, after: bool, **options: bool) -> Step:
    model, images = vision_model(name), on_gpu(4, 3, 224, 224)
    return adam_graph(model, lambda: model(images).square().mean(), after, **options)


def encoder_graph(after: bool) -> Step:
    layer = torch.nn.TransformerEncoderLayer(512, 8, dropout=0, batch_first=True)
    model, batch = torch.nn.TransformerEncoder(layer, 24).cuda().bfloat16(), on_gpu(4, 128, 512)
    return adam_graph(model, lambda: model(batch).square().mean(), after, fused=True)


def fed_graph(after: bool) -> Step:
    train, batch = vision_graph("resnet50", after, fused=True), on_gpu(4, 3, 224, 224)
    pinned = batch.cpu().pin_memory()

    def step() -> object:
        host_work(2)
        batch.copy_(pinned, non_blocking=True)
        return train()

    return step


def large_graph(after: bool) -> Step:
    train = captured(vit_training())

    def step() -> None:
        with cuflow.phase("augment"):
            host_work(0.5 if after else 2)
        train(), torch.cuda.synchronize()

    return step


def served_graph(after: bool) -> Step:
    model, text = made(transformers.BertModel, transformers.BertConfig()).eval().requires_grad_(False), tokens(1, 128)
    mask, answer = torch.zeros(1, 1, 128, 128, device="cuda", dtype=torch.bfloat16), on_gpu(1, 768)

    def encode() -> object:
        return answer.copy_(model(text, mask).pooler_output)

    forward = captured(encode) if after else encode
    return lambda: (forward(), json.dumps(answer.tolist()))


def logging_graph(name: str, after: bool, is_named: bool) -> Step:
    """It uploads each batch, and writes a log once it has the loss."""
    model, images, logged = vision_model(name), on_gpu(4, 3, 224, 224), on_gpu(1)
    optimizer, host = torch.optim.AdamW(model.parameters(), 0, capturable=True, fused=True), images.cpu()
    train = optimizing(optimizer, lambda batch: model(batch).square().mean())

    def learn() -> object:
        return logged.copy_(train(images).detach())

    work = captured(learn) if after else learn

    def step() -> None:
        if is_named:
            images.copy_(host)
        work(), logged.item()
        with cuflow.phase("log") if is_named else contextlib.nullcontext():
            host_work(0.3)

    return step


def compiled_mixer_graph(after: bool) -> Step:
    model, images = vision_model("mixer_s16_224").eval().requires_grad_(False), on_gpu(8, 3, 224, 224)
    compiled = torch.compile(model, mode="reduce-overhead" if after else "default")
    return lambda: (compiled(images), torch.cuda.synchronize())


def agent_graph(after: bool) -> Step:
    """A small policy learns after each move of a simulation on the host."""
    learn, states = trainer(512, layers=6), on_gpu(512, 512)
    work = captured(lambda: learn(states)) if after else lambda: learn(states)

    def step() -> None:
        host_work(0.4)
        work(), torch.cuda.synchronize()

    return step


def speech_graph(after: bool) -> Step:
    config = transformers.Wav2Vec2Config(num_hidden_layers=6)
    model, sound = made(transformers.Wav2Vec2ForCTC, config).eval().requires_grad_(False), on_gpu(1, 32_000)
    letters, host = model(sound).logits.argmax(dim=2), sound.cpu()

    def recognize() -> object:
        return letters.copy_(model(sound).logits.argmax(dim=2))

    forward = captured(recognize) if after else recognize
    return lambda: (sound.copy_(host), forward(), [letter for letter, _ in itertools.groupby(letters[0].tolist())])


def unrolled_graph(after: bool) -> Step:
    cell, sequence = torch.nn.LSTMCell(512, 512, device="cuda", dtype=torch.bfloat16), on_gpu(64, 128, 512)

    def loss() -> Any:
        last: Any = functools.reduce(lambda state, inputs: cell(inputs, state), sequence, None)
        return last[0].square().mean()

    return adam_graph(cell, loss, after, foreach=True)


def accumulating_graph(after: bool) -> Step:
    model, images = vision_model("resnet26d"), on_gpu(8, 3, 224, 224)
    optimizer = torch.optim.SGD(model.parameters(), 0, fused=True)

    def learn() -> None:
        for half in images.chunk(2):
            model(half).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    work = captured(learn) if after else learn
    return lambda: (work(), torch.cuda.synchronize())


@triton.jit
def iterate(values, rounds):  # type: ignore[no-untyped-def]
    places = values + tl.program_id(0) * 1024 + tl.arange(0, 1024)
    state = tl.load(places)
    for _ in range(rounds):
        state = tl.sin(state) + 0.5
    tl.store(places, state)


def triton_kernel(after: bool) -> Step:
    values, square = on_gpu(4096, 4096).float(), on_gpu(4096, 4096)

    def step() -> object:
        for _ in range(6):
            iterate[(values.numel() // 1024,)](values, 32 if after else 64)
            product = values.bfloat16() @ square
        return product[0, 0].item()

    return step


PAIRS = {
    "bert-item": bert_metrics,
    "gpt-clipping": gpt_clipping,
    "whisper-graph": whisper_graph,
    "compiled-graph": compiled_graph,
    "efficientnet-graph": efficientnet_graph,
    "training-graph": training_graph,
    "convnext-graph": lambda after: vision_graph("convnext_tiny", after, fused=True),
    "densenet-graph": lambda after: vision_graph("densenet121", after, fused=True),
    "mobilenet-graph": lambda after: vision_graph("mobilenetv3_large_100", after, foreach=True),
    "encoder-graph": encoder_graph,
    "fed-graph": fed_graph,
    "served-graph": served_graph,
    "logging-graph": lambda after: logging_graph("resnet34", after, is_named=True),
    "printing-graph": lambda after: logging_graph("deit_small_patch16_224", after, is_named=False),
    "compiled-mixer-graph": compiled_mixer_graph,
    "agent-graph": agent_graph,
    "unmarked-graph": lambda after: vision_graph("regnety_016", after, fused=True),
    "speech-graph": speech_graph,
    "unrolled-graph": unrolled_graph,
    "accumulating-graph": accumulating_graph,
    "xcit-graph": lambda after: vision_graph("xcit_tiny_12_p16_224", after, fused=True),
    "large-graph": large_graph,
    "triton-kernel": triton_kernel,
}

if __name__ == "__main__":
    take_turns(PAIRS[sys.argv[1]], finish)
