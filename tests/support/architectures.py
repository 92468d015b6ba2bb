"""Other people's models, with dropout on. Nothing is downloaded.

Each is a module whose forward takes a batch's tensors by name and returns the loss. `scale` is 1 for the CPU.
"""

import functools

import torch
from torch import nn
from torch.nn import functional

DROP = 0.1


class Model(nn.Module):
    def __init__(self, net, loss, **inputs):
        """Each of `inputs` makes one sample's tensor."""
        super().__init__()
        self.net, self.loss, self.inputs = net, loss, inputs

    def forward(self, **batch):
        return self.loss(self.net, **batch)

    def samples(self, count):
        return [{name: make() for name, make in self.inputs.items()} for _ in range(count)]


def noise(*shape):
    return functools.partial(torch.randn, shape)


def integers(below, *shape):
    return functools.partial(torch.randint, 3, below, shape)


def own_loss(net, **batch):
    return net(**batch).loss


def next_token(net, tokens):
    return net(input_ids=tokens, labels=tokens).loss


def classify(net, images, classes):
    return functional.cross_entropy(net(images), classes)


def denoise(net, sample, **more):
    return functional.mse_loss(net(sample, **more).sample[:, : sample.shape[1]], sample)


def of_transformers(name, **config):
    import transformers

    kind = getattr(transformers, name)
    return kind(kind.config_class(**config))


def decoder(name, scale, **more):
    width, words = 32 * scale, 1000 * scale
    sizes = {"hidden_size": width, "num_hidden_layers": 4, "num_attention_heads": 4, "vocab_size": words}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if name not in ("GPT2LMHeadModel", "OPTForCausalLM"):
        sizes |= {"intermediate_size": 3 * width, "num_key_value_heads": 2, "attention_dropout": DROP}
    return Model(
        of_transformers(name, **sizes, **tokens, **more), next_token, tokens=integers(words, 48 * scale)
    )


def lora(scale):
    import peft

    model = decoder("LlamaForCausalLM", scale)
    config = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=DROP, target_modules="all-linear")
    model.net = peft.get_peft_model(model.net, config)
    return model


def encoder(name, scale, **more):
    sizes = {"hidden_size": 32 * scale, "intermediate_size": 128 * scale, "num_attention_heads": 4}
    return of_transformers(name, num_hidden_layers=4, **sizes, **more)


def bert(scale):
    net = encoder("BertForMaskedLM", scale, vocab_size=1000 * scale)
    return Model(net, next_token, tokens=integers(1000 * scale, 48 * scale))


def seq2seq(name, scale, **sizes):
    net = of_transformers(
        name, d_model=32 * scale, vocab_size=1000 * scale, decoder_start_token_id=0, **sizes
    )
    return Model(net, next_token, tokens=integers(1000 * scale, 48 * scale))


def t5(scale):
    return seq2seq(
        "T5ForConditionalGeneration", scale, d_ff=128 * scale, d_kv=8 * scale, num_layers=3, num_heads=4
    )


def both_sides(scale):
    sizes = {"layers": 3, "attention_heads": 4, "ffn_dim": 128 * scale}
    return {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}


def bart(scale):
    return seq2seq("BartForConditionalGeneration", scale, **both_sides(scale))


def whisper(scale):
    sizes = {"d_model": 32 * scale, "vocab_size": 1000 * scale, "max_source_positions": 32 * scale}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    net = of_transformers(
        "WhisperForConditionalGeneration", dropout=DROP, **sizes, **tokens, **both_sides(scale)
    )
    return Model(net, own_loss, input_features=noise(80, 64 * scale), labels=integers(1000, 32 * scale))


def wav2vec2(scale):
    convolutions = {"conv_dim": (16 * scale,) * 3, "conv_stride": (5, 2, 2), "conv_kernel": (10, 3, 3)}
    net = encoder("Wav2Vec2ForSequenceClassification", scale, num_labels=8, layerdrop=0.0, **convolutions)
    return Model(net, own_loss, input_values=noise(1600 * scale), labels=integers(8))


def patchtst(scale):
    sizes = {"context_length": 256, "patch_length": 8, "patch_stride": 8, "prediction_length": 16}
    net = of_transformers(
        "PatchTSTForPrediction",
        num_input_channels=4,
        d_model=32 * scale,
        num_hidden_layers=4,
        ff_dropout=DROP,
        **sizes,
    )
    return Model(net, own_loss, past_values=noise(256, 4), future_values=noise(16, 4))


def images(net, pixels):
    return Model(net, classify, images=noise(3, pixels, pixels), classes=integers(8))


def of_timm(name, scale, **more):
    import timm

    net = timm.create_model(name, num_classes=8, drop_rate=DROP, drop_path_rate=DROP, **more)
    return images(net, 64 if scale == 1 else 224)


def timm_vit(scale):
    sizes = {"img_size": 64, "patch_size": 8, "embed_dim": 48, "depth": 4} if scale == 1 else {}
    return of_timm("vit_tiny_patch16_224", scale, proj_drop_rate=DROP, **sizes)


def of_torchvision(name, scale, **more):
    import torchvision

    return images(torchvision.models.get_model(name, num_classes=8, **more), 64 if scale == 1 else 224)


def densenet(scale):
    import torchvision

    sizes = (8, (3, 3), 16) if scale == 1 else (32, (6, 12, 24, 16), 64)
    return images(
        torchvision.models.DenseNet(*sizes, drop_rate=DROP, num_classes=8), 64 if scale == 1 else 128
    )


def swin(scale):
    import torchvision

    sizes = [4, 4], 24 * scale, [2, 4], [2, 4], [4, 4]
    return images(torchvision.models.SwinTransformer(*sizes, dropout=DROP, num_classes=8), 32 * scale)


def unet(scale):
    import diffusers

    net = diffusers.UNet2DConditionModel(
        block_out_channels=(16 * scale, 32 * scale),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        norm_num_groups=8,
        attention_head_dim=2,
        cross_attention_dim=32,
        dropout=DROP,
    )
    conditions = {"timestep": integers(1000), "encoder_hidden_states": noise(8, 32)}
    return Model(net, denoise, sample=noise(4, *[16 if scale == 1 else 48] * 2), **conditions)


def dit(scale):
    import diffusers

    sizes = {
        "num_attention_heads": 2 * scale,
        "attention_head_dim": 16,
        "num_layers": 4,
        "sample_size": 16 * scale,
    }
    net = diffusers.DiTTransformer2DModel(dropout=DROP, num_embeds_ada_norm=10, **sizes)
    conditions = {"timestep": integers(1000), "class_labels": integers(10)}
    return Model(net, denoise, sample=noise(4, 16 * scale, 16 * scale), **conditions)


def autoencoder(scale):
    import diffusers

    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    net = diffusers.AutoencoderKL(block_out_channels=(16 * scale,) * 2, norm_num_groups=8, **blocks)
    loss = functools.partial(denoise, sample_posterior=True)
    return Model(net, loss, sample=noise(3, 16 * scale, 16 * scale))


partial = functools.partial
BY_NAME = {
    "llama": partial(decoder, "LlamaForCausalLM"),
    "gpt2": partial(decoder, "GPT2LMHeadModel"),
    "opt": lambda scale: decoder(
        "OPTForCausalLM", scale, ffn_dim=128 * scale, word_embed_proj_dim=32 * scale
    ),
    "cohere": partial(decoder, "CohereForCausalLM"),
    "granite": partial(decoder, "GraniteForCausalLM", logits_scaling=8.0),
    "gemma2": lambda scale: decoder("Gemma2ForCausalLM", scale, head_dim=8 * scale),
    "qwen3": lambda scale: decoder("Qwen3ForCausalLM", scale, head_dim=8 * scale),
    **{each.__name__: each for each in (lora, bert, t5, bart, whisper, wav2vec2, patchtst)},
    "timm-vit": timm_vit,
    "efficientnet": partial(of_timm, "efficientnet_b0"),
    "convnext": partial(of_timm, "convnext_atto"),
    "resnet": partial(of_timm, "resnet18"),
    "mobilenet": partial(of_torchvision, "mobilenet_v3_small"),
    **{each.__name__: each for each in (densenet, swin, unet, dit, autoencoder)},
}
