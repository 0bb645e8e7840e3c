import peft
import torch
import transformers as hf
from torch.utils.data import DataLoader

from .programs import Trained, program

WORDS, LENGTH = 50, 12
BERT = {
    "vocab_size": WORDS,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}


def sentences(labels="tokens", is_padded=True):
    """The second batch has no padding, which some models branch on."""
    rows = []
    for index in range(16):
        length = LENGTH if index // 4 == 1 or not is_padded else int(torch.randint(4, LENGTH, ()))
        mask = (torch.arange(LENGTH) < length).long()
        ids = torch.randint(3, WORDS, (LENGTH,)) * mask
        targets = {
            "tokens": ids.masked_fill(mask == 0, -100),
            "class": ids[0] % 2,
            "tags": (ids % 2).masked_fill(mask == 0, -100),
        }
        extra = (
            {"start_positions": ids[0] % 4, "end_positions": ids[1] % 4}
            if labels == "span"
            else {"labels": targets[labels]}
        )
        rows.append({"input_ids": ids, "attention_mask": mask, **extra})
    return DataLoader(rows, 4)


def own_loss(network, batch):
    return network(**batch).loss


def add(library, name, make_network, labels="tokens", quick=False):
    program(library, name, quick)(
        lambda fit: fit(Trained(make_network(), own_loss), sentences(labels), sentences(labels))
    )


def gpt2():
    settings = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return hf.GPT2LMHeadModel(
        hf.GPT2Config(vocab_size=WORDS, n_embd=16, n_layer=2, n_head=2, n_positions=32, **settings)
    )


def decoder(kind, **settings):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = hf.AutoConfig.for_model(kind, vocab_size=WORDS, num_hidden_layers=2, **sizes, **settings)
    return hf.AutoModelForCausalLM.from_config(config)


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    return hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=WORDS, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    )


def bart():
    each = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in each.items()}
    config = hf.BartConfig(vocab_size=WORDS, d_model=16, dropout=0.0, max_position_embeddings=32, **sizes)
    return hf.BartForConditionalGeneration(config)


def distilbert():
    sizes = {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 32}
    config = hf.DistilBertConfig(vocab_size=WORDS, dropout=0.0, attention_dropout=0.0, qa_dropout=0.0, **sizes)
    return hf.DistilBertForQuestionAnswering(config)


def checkpointed(network):
    network.gradient_checkpointing_enable()
    return network


def bert():
    return hf.BertForSequenceClassification(hf.BertConfig(**BERT))


add("transformers", "BERT, classes", bert, "class", quick=True)
add("transformers", "BERT, masked words", lambda: hf.BertForMaskedLM(hf.BertConfig(**BERT)))
add("transformers", "RoBERTa, tags", lambda: hf.RobertaForTokenClassification(hf.RobertaConfig(**BERT)), "tags")
add("transformers", "DistilBERT, answers", distilbert, "span")
add("transformers", "GPT-2", gpt2, quick=True)
add("transformers", "GPT-2, gradient checkpointing", lambda: checkpointed(gpt2()))
add("transformers", "Llama", lambda: decoder("llama"))
add("transformers", "Mistral", lambda: decoder("mistral", sliding_window=6))
add("transformers", "T5", t5)
add("transformers", "BART", bart)
add("peft", "LoRA on Llama", lambda: peft.get_peft_model(decoder("llama"), peft.LoraConfig(r=2, task_type="CAUSAL_LM")))
add("peft", "IA3 on T5", lambda: peft.get_peft_model(t5(), peft.IA3Config(task_type="SEQ_2_SEQ_LM")))
add(
    "peft",
    "Prompt tuning of GPT-2",
    lambda: peft.get_peft_model(gpt2(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)),
)


@program("transformers", "ViT")
def vit(fit):
    network = hf.ViTForImageClassification(hf.ViTConfig(image_size=16, patch_size=4, num_labels=3, **BERT))
    data = DataLoader([{"pixel_values": torch.randn(3, 16, 16), "labels": index % 3} for index in range(16)], 4)
    return fit(Trained(network, own_loss), data, data)


@program("transformers", "BERT with Adafactor")
def adafactor(fit):
    optimizer = lambda weights: hf.Adafactor(
        weights, lr=1e-3, relative_step=False, scale_parameter=False, eps=(1e-12, 1e-3)
    )
    return fit(Trained(bert(), own_loss, optimizer), sentences("class"))


@program("transformers", "T5, `generate()` in validation")
def generating(fit):
    class Generating(Trained):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            prompts = {key: batch[key] for key in ("input_ids", "attention_mask")}
            ways = {"greedy": {}, "sampled": {"do_sample": True}, "beams": {"num_beams": 2}}
            for name, way in ways.items():
                tokens = self.network.generate(**prompts, max_new_tokens=6 + batch_idx, **way)
                self.log(name, (tokens * torch.arange(tokens.numel()).view_as(tokens)).sum().cos(), batch_size=1)

    return fit(Generating(t5(), own_loss), sentences(), sentences())
