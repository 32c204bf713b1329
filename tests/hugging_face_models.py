"""Hugging Face architectures at toy sizes, each with keyword inputs."""

import torch
import transformers as hf

TRANSFORMER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}


def _tokens(padded):
    mask = torch.ones(2, 8, dtype=torch.int64)
    mask[1, padded] = 0
    return {"input_ids": torch.randint(0, 50, (2, 8)), "attention_mask": mask}


def bert():
    return hf.BertModel(hf.BertConfig(vocab_size=50, **TRANSFORMER)), _tokens(slice(5, None))


def gpt2():
    config = hf.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    return hf.GPT2LMHeadModel(config), _tokens(slice(5, None))


def llama():
    # Padding on the left leaves rows of the attention that see no key.
    config = hf.LlamaConfig(vocab_size=50, num_key_value_heads=1, **TRANSFORMER)
    return hf.LlamaForCausalLM(config), _tokens(slice(0, 3))


def vit():
    config = hf.ViTConfig(image_size=16, patch_size=8, **TRANSFORMER)
    return hf.ViTForImageClassification(config), {"pixel_values": torch.randn(1, 3, 16, 16)}


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    return hf.ResNetForImageClassification(config), {"pixel_values": torch.randn(1, 3, 32, 32)}


def build(name):
    torch.manual_seed(0)
    model, inputs = globals()[name]()
    return model.eval(), inputs
