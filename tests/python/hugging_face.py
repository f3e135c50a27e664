"""Small random models of transformers, with their batches and tensor-parallel layouts."""

import torch
import transformers

VOCABULARY, LENGTH = 53, 8
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
# Larger weights than usual, so that attention and its mask matter to the loss.
SPREAD = {"initializer_range": 0.2}
ROWS, COLUMNS = ("tp", None), (None, "tp")


def gpt2(dropout=0.0):
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY,
        n_positions=16,
        n_embd=32,
        n_layer=2,
        n_head=4,
        bos_token_id=0,
        eos_token_id=0,
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout),
        **SPREAD,
    )
    return transformers.GPT2LMHeadModel(config)


def llama(**changes):
    settings = SIZES | SPREAD | {"vocab_size": VOCABULARY, "num_key_value_heads": 2} | changes
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings))


def bert(dropout=0.0):
    config = transformers.BertConfig(
        vocab_size=VOCABULARY, **SIZES, **SPREAD, **dict.fromkeys(NO_DROPOUT, dropout)
    )
    return transformers.BertForMaskedLM(config)


def vit():
    config = transformers.ViTConfig(
        image_size=12, patch_size=4, num_labels=5, **SIZES, **SPREAD, **NO_DROPOUT
    )
    return transformers.ViTForImageClassification(config)


def text_batch(rows=4):
    ids = torch.randint(VOCABULARY, (rows, LENGTH))
    return {"input_ids": ids, "labels": ids}


def padded_batch(rows=4):
    """Some rows are padded on the left, and some on the right."""
    is_token = torch.arange(LENGTH) < torch.randint(3, LENGTH + 1, (rows, 1))
    is_token[::2] = is_token[::2].flip(1)
    ids = torch.randint(1, VOCABULARY, (rows, LENGTH)) * is_token
    labels = ids.where(is_token, -100)
    return {"input_ids": ids, "attention_mask": is_token.long(), "labels": labels}


def image_batch(rows=4):
    return {"pixel_values": torch.randn(rows, 3, 12, 12), "labels": torch.randint(5, (rows,))}


MODELS = {
    "gpt2": (
        gpt2,
        text_batch,
        {
            "*c_attn.weight": COLUMNS,
            "*c_fc.weight": COLUMNS,
            "*c_proj.weight": ROWS,
            "*wte.weight": ROWS,
        },
    ),
    "llama": (llama, padded_batch, {"*[qkvep]_proj.weight": ROWS, "*[on]_proj.weight": COLUMNS}),
    "bert": (
        bert,
        padded_batch,
        {
            "*.self.*.weight": ROWS,
            "*intermediate.dense.weight": ROWS,
            "*output.dense.weight": COLUMNS,
        },
    ),
    "vit": (
        vit,
        image_batch,
        {
            "*[qkv]_proj.weight": ROWS,
            "*fc1.weight": ROWS,
            "*o_proj.weight": COLUMNS,
            "*fc2.weight": COLUMNS,
        },
    ),
}
