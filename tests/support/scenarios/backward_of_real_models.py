"""Trains each case for three steps: `FOLDER DEVICE MODEL[+checkpoint|+reentrant|+compile]...`

On the CPU the models are tiny.
"""

import functools
import sys
import time
from pathlib import Path

import planted
import torch
import workloads
from torch.utils.checkpoint import checkpoint

folder, accelerator, *cases = sys.argv[1:]
TINY = accelerator == "cpu"


class Llama(workloads.GPT2):
    def __init__(self):
        import peft
        import transformers

        workloads.Workload.__init__(self)
        width, layers, self.shape = (64, 2, (2, 64)) if TINY else (512, 4, (4, 1024))
        config = transformers.LlamaConfig(
            vocab_size=16 * width,
            hidden_size=width,
            intermediate_size=4 * width,
            num_hidden_layers=layers,
            num_attention_heads=4,
            use_cache=False,
        )
        lora = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        self.net = peft.get_peft_model(transformers.LlamaForCausalLM(config), lora)


class ViT(workloads.ResNet):
    def __init__(self):
        import timm

        workloads.Workload.__init__(self)
        self.shape = (4, 3, 32, 32) if TINY else (64, 3, 56, 56)
        self.net = timm.create_model("vit_tiny_patch16_224", depth=1, patch_size=4, img_size=self.shape[-1])


def build(name):
    if name == "gpt2":
        return workloads.GPT2(2, 64, n_layer=2, n_embd=48, vocab_size=2000) if TINY else workloads.GPT2(4)
    if name == "resnet50":
        return workloads.ResNet("resnet18", 2, 32) if TINY else workloads.ResNet(batch_size=32)
    return {"llama": Llama, "vit": ViT}[name]()


def checkpointed(net, reentrant):
    if hasattr(net, "gradient_checkpointing_enable"):
        net.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
        net.enable_input_require_grads()
        return
    for layer in (net.layer1, net.layer2, net.layer3, net.layer4):
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=reentrant)


for case in cases:
    started, (name, _, change) = time.monotonic(), case.partition("+")
    with torch.device(accelerator):
        model = build(name).train()
    if change == "compile":
        model.net = torch.compile(model.net)
    elif change:
        checkpointed(model.net, change == "reentrant")
    precision = "32-true" if TINY else "bf16-mixed"
    trainer = planted.trainer(Path(folder, case), accelerator=accelerator, precision=precision)
    trainer.fit(model, workloads.repeat(model.make_batch(), 3))
    del model, trainer
    if not TINY:
        planted.empty_gpu()
    print(f"{case} took {time.monotonic() - started:.1f} s")
